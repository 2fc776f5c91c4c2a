"""Turns code of CPython 3.11 to 3.14 into our instructions. No other module names an opcode or a version."""

from __future__ import annotations

import dis
import inspect
import operator
import re
import sys
from collections.abc import Callable
from functools import lru_cache
from types import CodeType
from typing import Any

from jitnb.capture.bytecode import primitives as p
from jitnb.capture.bytecode.instructions import (
    DONE,
    EMPTY,
    FUNCTION,
    HANDLING,
    JUMPS,
    Decoded,
    Handler,
    Instruction,
    Op,
)

VERSION = sys.version_info[:2]
IS_SUPPORTED = sys.implementation.name == "cpython" and (3, 11) <= VERSION <= (3, 14)
RELEASES_FIRST_SLOT_FIRST = VERSION < (3, 14)  # of a frame that returns

Step = tuple[Op, Any]  # until the steps are laid out, a jump's argument is a byte offset


class Undecodable(Exception):
    """The function can only run natively. The message finishes the sentence "The function ..."."""


def decode(code: CodeType) -> Decoded:
    # Code objects compare equal across files, and the file is what tracebacks and reports show.
    decoded = _decode(code, code.co_filename, code.co_qualname)
    if isinstance(decoded, str):
        raise Undecodable(decoded)
    return decoded


@lru_cache(maxsize=4096)
def _decode(code: CodeType, file: str, name: str) -> Decoded | str:
    if code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR | inspect.CO_ITERABLE_COROUTINE):
        return "is asynchronous"
    if reader := _reader_of_variables(code):
        return f"{reader}, which looks at its frame"
    try:
        return _Translation(code).lay_out()
    except Undecodable as error:
        return str(error)


def _reader_of_variables(code: CodeType) -> str:
    """What the function does that needs its variables in a real frame, as far as its names tell."""
    if "set_trace" in code.co_names:
        return "starts a debugger"
    if "f_locals" in code.co_names and not {"currentframe", "_getframe", "stack"}.isdisjoint(code.co_names):
        return "reads f_locals"
    # Data frames take a variable as "@name" in an expression.
    mentioned = {name for each in code.co_consts if type(each) is str for name in re.findall(r"@(\w+)", each)}
    has_expression = not {"query", "eval"}.isdisjoint(code.co_names)
    is_local = not mentioned.isdisjoint((*code.co_varnames, *code.co_cellvars, *code.co_freevars))
    return "names a variable in a query" if has_expression and is_local else ""


def _apply(function: Callable[..., object], operands: int, *constants: object) -> Step:
    return Op.APPLY, (function, operands, constants)


_LOOP = Op.LOOP  # which is slow to read
POP: Step = Op.POP, None
NULL, SWAP, THIS_FUNCTION = (Op.CONST, EMPTY), (Op.SWAP, 2), (Op.PEEK, FUNCTION)
TRUTH, NOT, END = _apply(bool, 1), _apply(operator.not_, 1), (Op.UNREACHABLE, None)

# In the order of BINARY_OP's argument.
_ARITHMETIC = ["add", "and", "floordiv", "lshift", "matmul", "mul", "mod", "or", "pow", "rshift", "sub", "truediv"]
_ARITHMETIC += ["xor"]
_BINARY = [getattr(operator, f"__{i}{name}__") for i in ("", "i") for name in _ARITHMETIC] + [operator.getitem]
_COMPARISONS = dict(zip(dis.cmp_op, (operator.lt, operator.le, operator.eq, operator.ne, operator.gt, operator.ge)))
_CONVERSIONS = (None, str, repr, ascii)
_COMMON_CONSTANTS = (AssertionError, NotImplementedError, tuple, all, any)
_FUNCTION_PARTS = {16: "__annotate__", 8: "__closure__", 4: "__annotations__", 2: "__kwdefaults__", 1: "__defaults__"}
_BUILDERS = {"TUPLE": p.build_tuple, "LIST": p.build_list, "SET": p.build_set, "STRING": p.build_string, "SLICE": slice}
_EXTENDERS = {
    "LIST_APPEND": list.append,
    "LIST_EXTEND": list.extend,
    "SET_ADD": set.add,
    "SET_UPDATE": set.update,
    "DICT_UPDATE": p.add_entries,
    "DICT_MERGE": p.add_keywords,
}

# These builtins look at the frame that calls them, and an interpreted frame is not there to be seen.
# IPython turns `%time ...` and `!ls {name}` into calls of `get_ipython()`.
_FRAME_READERS = {"locals", "eval", "exec", "breakpoint", "get_ipython"}
_FRAME_READERS_WITHOUT_ARGUMENTS = {"vars", "dir"}

# Opcodes that mean the same whatever their argument.
_FIXED: dict[str, list[Step]] = {
    **{name: [] for name in ("NOP", "RESUME", "PRECALL", "EXTENDED_ARG", "NOT_TAKEN", "KW_NAMES")},
    **{name: [] for name in ("COPY_FREE_VARS", "RETURN_GENERATOR")},  # done when the frame is made
    "POP_TOP": [POP],
    "POP_ITER": [POP],
    "END_FOR": [POP, POP] if VERSION == (3, 12) else [POP],
    "END_SEND": [SWAP, POP],
    "PUSH_NULL": [NULL],
    "RETURN_VALUE": [(Op.RETURN, None)],
    "YIELD_VALUE": [(Op.YIELD, None)],
    "TO_BOOL": [TRUTH],
    "UNARY_NOT": [NOT],
    "UNARY_POSITIVE": [_apply(operator.pos, 1)],
    "UNARY_NEGATIVE": [_apply(operator.neg, 1)],
    "UNARY_INVERT": [_apply(operator.invert, 1)],
    "LIST_TO_TUPLE": [_apply(tuple, 1)],
    "BINARY_SUBSCR": [_apply(operator.getitem, 2)],
    "BINARY_SLICE": [_apply(slice, 2), _apply(operator.getitem, 2)],
    "STORE_SUBSCR": [_apply(p.store_item, 3), POP],
    "STORE_SLICE": [_apply(slice, 2), _apply(p.store_item, 3), POP],
    "DELETE_SUBSCR": [_apply(operator.delitem, 2), POP],
    "GET_ITER": [_apply(iter, 1)],
    "GET_YIELD_FROM_ITER": [_apply(iter, 1)],
    "FORMAT_SIMPLE": [_apply(format, 1)],
    "FORMAT_WITH_SPEC": [_apply(format, 2)],
    "LOAD_ASSERTION_ERROR": [(Op.CONST, AssertionError)],
    "LOAD_BUILD_CLASS": [THIS_FUNCTION, _apply(p.load_global, 1, "__build_class__")],
    "GET_LEN": [(Op.COPY, 1), _apply(len, 1)],
    "MATCH_SEQUENCE": [(Op.COPY, 1), _apply(p.has_flag, 1, p.SEQUENCE_FLAG)],
    "MATCH_MAPPING": [(Op.COPY, 1), _apply(p.has_flag, 1, p.MAPPING_FLAG)],
    "MATCH_KEYS": [(Op.COPY, 2), (Op.COPY, 2), _apply(p.match_keys, 2)],
    "PUSH_EXC_INFO": [(Op.PEEK, HANDLING), SWAP, (Op.COPY, 1), (Op.STORE, HANDLING)],
    "POP_EXCEPT": [(Op.STORE, HANDLING)],
    "CHECK_EXC_MATCH": [(Op.COPY, 2), SWAP, _apply(p.exception_matches, 2)],
    "RERAISE": [_apply(p.throw_again, 1), END],
    "CLEANUP_THROW": [END],
    "STOPITERATION_ERROR": [END],
    "WITH_EXCEPT_START": [(Op.COPY, 5 if VERSION >= (3, 14) else 4), (Op.COPY, 2), _apply(p.exit_with, 2)],
    "BEFORE_WITH": [
        (Op.COPY, 1),
        _apply(p.special_method, 1, "__exit__"),
        SWAP,
        _apply(p.special_method, 1, "__enter__"),
        NULL,
        (Op.CALL, (0, ())),
    ],
}

_PLAIN_NAMES = {name: re.sub("_BORROW|_FORWARD|_BACKWARD|_NO_INTERRUPT", "", name) for name in dis.opmap}


def _name_of(instruction: dis.Instruction) -> str:
    """The opcode's name, less the marks of variants that differ only in speed."""
    if instruction.opname == "CALL_INTRINSIC_1":
        return instruction.argrepr.removeprefix("INTRINSIC_")
    return _PLAIN_NAMES[instruction.opname]


class _Translation:
    def __init__(self, code: CodeType) -> None:
        self.code = code
        bytecode = dis.Bytecode(code)
        self.source = list(bytecode)
        self.exception_table = bytecode.exception_entries  # type: ignore[attr-defined]
        cells = (name for name in code.co_cellvars if name not in code.co_varnames)
        self.names = (*code.co_varnames, *cells, *code.co_freevars)
        self.keywords: tuple[str, ...] = ()  # for the next call

    def lay_out(self) -> Decoded:
        """Translate each opcode, mark the heads of loops, and turn byte offsets into positions."""
        heads = {each.argval: each.offset for each in self.source if _is_back_edge(each)}
        translated: list[list[Step]] = []
        starts, ends, count = {}, {}, 0
        for index, each in enumerate(self.source):
            steps = self.translate(index)
            translated.append([(Op.LOOP, heads[each.offset]), *steps] if each.offset in heads else steps)
            starts[each.offset] = count
            count += len(translated[-1])
            ends[each.offset] = count - 1
        handlers, instructions, line = self.handlers(starts), [], self.code.co_firstlineno
        for each, steps in zip(self.source, translated):
            line, handler = (each.positions and each.positions.lineno) or line, handlers.get(each.offset)
            for op, arg in steps:
                position = ends[arg] if op is _LOOP else starts[arg] if op in JUMPS else arg
                instructions.append(Instruction(op, position, line, handler))
        return Decoded(self.code, instructions, self.names)

    def handlers(self, starts: dict[int, int]) -> dict[int, Handler]:
        # The handlers that CPython wraps round every generator and `yield from` are the interpreter's own business.
        opcodes = {each.offset: each for each in self.source}
        return {
            offset: Handler(starts[entry.target], entry.depth, entry.lasti)
            for entry in self.exception_table
            if _name_of(opcodes[entry.target]) not in ("STOPITERATION_ERROR", "CLEANUP_THROW")
            for offset in range(entry.start, entry.end, 2)
        }

    def translate(self, index: int) -> list[Step]:
        each = self.source[index]
        name, arg, value = _name_of(each), each.arg or 0, each.argval
        if name == "KW_NAMES":
            self.keywords = self.code.co_consts[arg]
        if name in _FIXED:
            return _FIXED[name]
        following = self.source[index + 1].offset if index + 1 < len(self.source) else -1
        steps = self.variable(name, arg, value, index) or self.expression(name, arg, value)
        steps = steps or self.call(name, arg, index) or self.control(name, arg, value, following)
        if not steps:
            raise Undecodable(f"uses syntax that capture does not model ({name})")
        return steps

    def variable(self, name: str, arg: int, value: Any, index: int) -> list[Step] | None:
        match name:
            case "LOAD_CONST" | "LOAD_SMALL_INT":
                return [(Op.CONST, value)]
            case "LOAD_COMMON_CONSTANT":
                return [(Op.CONST, _COMMON_CONSTANTS[arg])]
            case "LOAD_FAST" | "LOAD_FAST_CHECK" | "LOAD_CLOSURE":
                return [(Op.LOAD, arg)]
            case "STORE_FAST":
                return [(Op.STORE, arg)]
            case "DELETE_FAST":
                return [(Op.LOAD, arg), POP, NULL, (Op.STORE, arg)]
            case "LOAD_FAST_AND_CLEAR":
                return [(Op.PEEK, arg), NULL, (Op.STORE, arg)]
            case "LOAD_FAST_LOAD_FAST":
                return [(Op.LOAD, arg >> 4), (Op.LOAD, arg & 15)]
            case "STORE_FAST_LOAD_FAST":
                return [(Op.STORE, arg >> 4), (Op.LOAD, arg & 15)]
            case "STORE_FAST_STORE_FAST":
                return [(Op.STORE, arg >> 4), (Op.STORE, arg & 15)]
            case "MAKE_CELL":
                return [(Op.PEEK, arg), _apply(p.make_cell, 1), (Op.STORE, arg)]
            case "LOAD_DEREF":
                return self.load_cell(arg)
            case "STORE_DEREF":
                return [(Op.LOAD, arg), _apply(p.store_cell, 2), POP]
            case "DELETE_DEREF":
                return [*self.load_cell(arg), POP, NULL, (Op.LOAD, arg), _apply(p.store_cell, 2), POP]
            case "LOAD_GLOBAL":
                if value in _FRAME_READERS or (value in _FRAME_READERS_WITHOUT_ARGUMENTS and self.is_bare_call(index)):
                    raise Undecodable(f"calls {value}(), which looks at its frame")
                load, null = [THIS_FUNCTION, _apply(p.load_global, 1, value)], [NULL] * (arg & 1)
                return load + null if VERSION >= (3, 13) else null + load
            case "STORE_GLOBAL":
                return [THIS_FUNCTION, _apply(p.store_global, 2, value), POP]
            case "DELETE_GLOBAL":
                return [THIS_FUNCTION, _apply(p.delete_global, 1, value), POP]
            case "IMPORT_NAME":
                return [THIS_FUNCTION, _apply(p.import_name, 3, value)]
            case "IMPORT_FROM":
                return [(Op.COPY, 1), _apply(p.import_from, 1, value)]
        return None

    def load_cell(self, slot: int) -> list[Step]:
        return [(Op.LOAD, slot), _apply(p.load_cell, 1, self.names[slot], self.names[slot] in self.code.co_freevars)]

    def is_bare_call(self, index: int) -> bool:
        """Whether the global that is loaded at `index` is called at once, with no arguments."""
        following = self.source[index + 1]
        return (
            following.opname in ("PRECALL", "CALL") and following.arg == 0 and bool((self.source[index].arg or 0) & 1)
        )

    def expression(self, name: str, arg: int, value: Any) -> list[Step] | None:
        match name:
            case "COPY" | "SWAP":
                return [(Op[name], arg)]
            case "BINARY_OP":
                return [_apply(_BINARY[arg], 2)]
            case "COMPARE_OP":
                return [_apply(_COMPARISONS[value], 2)] + [TRUTH] * (VERSION >= (3, 13) and bool(arg & 16))
            case "IS_OP":
                return [_apply(operator.is_, 2)] + [NOT] * arg
            case "CONTAINS_OP":
                return [_apply(p.contains, 2)] + [NOT] * arg
            case "LOAD_METHOD":
                return [_apply(getattr, 1, value), NULL]
            case "LOAD_ATTR":
                return [_apply(getattr, 1, value)] + [NULL] * (VERSION >= (3, 12) and arg & 1)
            case "LOAD_SUPER_ATTR":  # the stack holds `super`, the class and the instance
                call: list[Step] = [(Op.CALL, (1, ()))]
                return call + [_apply(getattr, 1, value)] + [NULL] * (arg & 1)
            case "LOAD_SPECIAL":
                return [_apply(p.special_method, 1, ("__enter__", "__exit__")[arg]), NULL]
            case "STORE_ATTR":
                return [_apply(p.store_attribute, 2, value), POP]
            case "DELETE_ATTR":
                return [_apply(delattr, 1, value), POP]
            case "BUILD_TUPLE" | "BUILD_LIST" | "BUILD_SET" | "BUILD_STRING" | "BUILD_SLICE":
                return [_apply(_BUILDERS[name.removeprefix("BUILD_")], arg)]  # type: ignore[arg-type]
            case "BUILD_MAP":
                return [_apply(p.build_dict, 2 * arg)]
            case "BUILD_CONST_KEY_MAP":
                return [_apply(p.build_keyed_dict, arg + 1)]
            case "MAP_ADD":
                return [(Op.COPY, arg + 2), _apply(p.add_entry, 3), POP]
            case _ if name in _EXTENDERS:
                return [(Op.COPY, arg + 1), SWAP, _apply(_EXTENDERS[name], 2), POP]  # type: ignore[arg-type]
            case "UNPACK_SEQUENCE":
                return [_apply(p.unpack, 1, arg, None), (Op.SPREAD, None)]
            case "UNPACK_EX":
                return [_apply(p.unpack, 1, arg & 255, arg >> 8), (Op.SPREAD, None)]
            case "CONVERT_VALUE":
                return [_apply(_CONVERSIONS[arg] or str, 1)]
            case "FORMAT_VALUE":
                conversion = _CONVERSIONS[arg & 3]
                convert = [_apply(conversion, 1)] if conversion else []
                return [SWAP, *convert, SWAP, _apply(format, 2)] if arg & 4 else [*convert, _apply(format, 1)]
            case "MATCH_CLASS":
                return [_apply(p.match_class, 3, arg)]
        return None

    def call(self, name: str, arg: int, index: int) -> list[Step] | None:
        match name:
            case "CALL":
                keywords, self.keywords = self.keywords, ()
                loader = index - (2 if VERSION == (3, 11) else 1)
                is_super = (self.source[loader].opname, self.source[loader].argval) == ("LOAD_GLOBAL", "super")
                if is_super and self.is_bare_call(loader) and "__class__" in self.names:
                    instance = self.load_cell(0) if self.names[0] in self.code.co_cellvars else [(Op.LOAD, 0)]
                    return [*self.load_cell(self.names.index("__class__")), *instance, (Op.CALL, (2, ()))]
                return [(Op.CALL, (arg, keywords))]
            case "CALL_KW":
                names = next(each for each in reversed(self.source[:index]) if each.opname == "LOAD_CONST")
                return [POP, (Op.CALL, (arg, names.argval))]
            case "CALL_FUNCTION_EX":
                return [NULL] * (VERSION < (3, 14) and not arg & 1) + [_apply(p.call_spread, 4)]
            case "MAKE_FUNCTION":
                parts = [_apply(p.with_attribute, 2, part) for bit, part in _FUNCTION_PARTS.items() if arg & bit]
                return [THIS_FUNCTION, _apply(p.make_function, 2), *parts]
            case "SET_FUNCTION_ATTRIBUTE":
                return [_apply(p.with_attribute, 2, _FUNCTION_PARTS[arg])]
        return None

    def control(self, name: str, arg: int, target: Any, following: int) -> list[Step] | None:
        match name:
            case "JUMP":
                return [(Op.JUMP, target)]
            case "POP_JUMP_IF_TRUE" | "POP_JUMP_IF_FALSE":
                return [TRUTH] * (VERSION < (3, 13)) + [(Op[name.removeprefix("POP_")], target)]
            case "POP_JUMP_IF_NONE":
                return [_apply(operator.is_, 1, None), (Op.JUMP_IF_TRUE, target)]
            case "POP_JUMP_IF_NOT_NONE":
                return [_apply(operator.is_, 1, None), (Op.JUMP_IF_FALSE, target)]
            case "JUMP_IF_TRUE_OR_POP" | "JUMP_IF_FALSE_OR_POP":
                return [(Op.COPY, 1), TRUTH, (Op[name.removesuffix("_OR_POP")], target), POP]
            case "FOR_ITER":
                advance = [(Op.COPY, 1), _apply(next, 1, DONE), (Op.COPY, 1), _apply(operator.is_, 1, DONE)]
                leave = [POP, POP] if VERSION == (3, 11) else []
                return [*advance, (Op.JUMP_IF_FALSE, following), *leave, (Op.JUMP, target)]
            case "SEND":
                advance = [(Op.COPY, 2), SWAP, _apply(p.send, 2), (Op.SPREAD, None)]
                leave = [SWAP, POP] if VERSION == (3, 11) else []
                return [*advance, (Op.JUMP_IF_FALSE, following), *leave, (Op.JUMP, target)]
            case "RETURN_CONST":
                return [(Op.CONST, self.code.co_consts[arg]), (Op.RETURN, None)]
            case "RAISE_VARARGS":
                return [_apply(p.throw, arg), END] if arg else [(Op.PEEK, HANDLING), _apply(p.throw_again, 1), END]
        return None


def _is_back_edge(instruction: dis.Instruction) -> bool:
    # The jumps that take no interrupt close a `yield from`, or come back from an `except` clause that was moved away.
    return "BACKWARD" in instruction.opname and "NO_INTERRUPT" not in instruction.opname
