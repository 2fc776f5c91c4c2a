import pytest
import torch

import jitnb
from tests.backends.cpu.routines.cases import matmul
from tests.backends.cpu.routines.checking import check, new_case


@pytest.mark.parametrize("layout", ["NN", "NT", "TN", "TT", "SS", "BB"])
@pytest.mark.parametrize(
    "sizes",
    [(1, 1, 1, 1), (1, 1, 300, 1100), (1, 700, 33, 1), (3, 5, 70, 10), (1, 31, 600, 130), (2, 101, 1030, 333)],
    ids=str,
)
def test_any_shape_and_layout(sizes, layout):
    check(matmul(new_case(), *sizes, layout, epilogue=True))


@pytest.mark.parametrize("layout", ["NN", "NT", "TN"])
def test_float64_with_gaps_between_rows(layout):
    check(matmul(new_case(torch.float64), 1, 50, 530, 77, layout, gap=3))


@pytest.mark.parametrize("rows", [15, 64, 90])
@pytest.mark.parametrize("is_symbolic", [False, True])
def test_few_rows_by_a_large_weight(rows, is_symbolic):
    check(matmul(new_case(symbolic=(rows,) * is_symbolic), 1, rows, 250, 2231, "NT", epilogue=True))


@pytest.mark.parametrize("rows, depth, columns", [(19, 700, 250), (2, 75, 4200), (3, 9000, 70)])
@pytest.mark.parametrize("is_symbolic", [False, True])
def test_threads_share_the_depth_of_a_streamed_weight(rows, depth, columns, is_symbolic):
    check(matmul(new_case(symbolic=(rows, depth) * is_symbolic), 1, rows, depth, columns, "NN", epilogue=True))


def test_an_epilogue_with_an_operand_too_large_for_the_cache():
    check(matmul(new_case(), 1, 700, 20, 900, epilogue=True))


@pytest.mark.parametrize("rows", [384, 512])
def test_a_transposed_operand_whose_lines_clash_in_the_cache(rows):
    check(matmul(new_case(), 1, rows, 600, 100, "TN"))


@pytest.mark.parametrize("layout", ["NN", "NT"])
@pytest.mark.parametrize("rows", [3, 20, 250])
@pytest.mark.parametrize("columns", [15, 128, 241])
def test_symbolic_sizes_need_not_resemble_their_hints(rows, columns, layout):
    case = matmul(new_case(symbolic=(2, rows, 300, columns)), 2, rows, 300, columns, layout, epilogue=True)
    check(case, hints=dict.fromkeys(case.hints, 64))


@pytest.mark.parametrize("planned, running", [(12, 2), (1, 3), (4, 1)])
def test_the_number_of_threads_may_change_after_compiling(planned, running):
    case, before = matmul(new_case(), 1, 300, 200, 300, epilogue=True), torch.get_num_threads()
    try:
        torch.set_num_threads(planned)
        launch = case.build()
        torch.set_num_threads(running)
        launch()
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(case.results, case.reference(torch.clone), rtol=0, atol=1e-4)


def test_a_weight_changed_behind_autograds_back_is_seen():
    case = matmul(new_case(), 1, 100, 100, 100)
    launch, weight = case.build(), case.tensors[case.step.right.buffer]
    launch()
    first = case.results[0].clone()
    weight.data.mul_(2)
    launch()
    assert torch.equal(case.results[0], 2 * first)


@pytest.mark.parametrize("rows", [3, 70])
def test_infinities_and_nans_stay_in_their_rows_and_columns(rows):
    case = matmul(new_case(), 1, rows, 35, 21)
    case.tensors[case.step.left.buffer][0, -1, -1] = torch.inf
    case.tensors[case.step.right.buffer][0, 0, -1] = torch.nan
    check(case)


@pytest.mark.parametrize(("depth", "columns"), [(5, 300), (8, 1027), (43, 2500)])
def test_one_row_is_streamed_with_any_depth_width_and_stride(depth, columns):
    jitnb.reset()
    row, weight, bias = torch.randn(2 * depth)[None, ::2], torch.randn(depth, columns + 3)[:, 3:], torch.randn(columns)
    weight[-1, 7] = torch.inf
    product = lambda row, weight, bias: torch.addmm(bias, row, weight).relu()
    torch.testing.assert_close(jitnb.compile(product)(row, weight, bias), product(row, weight, bias))
    assert {kernel["kind"] for kernel in jitnb.report().to_dict()["kernels"]} == {"generated"}


@pytest.mark.parametrize("dtype, rows", [(torch.float32, 1), (torch.bfloat16, 3)], ids=str)
def test_products_of_one_input_run_as_one_and_see_the_weights_from_before_a_write(dtype, rows):
    def project(x, weights):
        products = [x @ weight.T for weight in weights]
        weights[1].add_(1)
        return products[0].relu(), products[1], products[2] + 1, x @ weights[1].T

    jitnb.reset()
    x, *weights = (torch.randint(-3, 4, (size, 250)).to(dtype) for size in (rows, 401, 7, 190))
    wanted = project(x, [weight.clone() for weight in weights])
    torch.testing.assert_close(jitnb.compile(project)(x, weights), wanted, rtol=0, atol=0)
    flops = [kernel["flops"] for kernel in jitnb.report().to_dict()["kernels"]]
    assert 2 * rows * 250 * (401 + 7 + 190) in flops
