/** Marks in a cell's editor: a glyph in the gutter, an underline, and the finding's text on hovering over either. */
import { type EditorState, StateEffect, StateField } from "@codemirror/state";
import { Decoration, EditorView, gutter, GutterMarker, ViewPlugin } from "@codemirror/view";
import { render } from "preact";

import { KINDS, locate, type Mark } from "./marks";

/** Replace an editor's marks. An editor that has never had any is left exactly as it was. */
export function showMarks(view: EditorView, marks: Mark[]): void {
  const shown = view.state.field(marksField, false);
  if (JSON.stringify(shown?.marks ?? []) === JSON.stringify(marks)) return;
  if (!shown) view.dispatch({ effects: StateEffect.appendConfig.of([marksField, glyphs, underlines, hover]) });
  view.dispatch({ effects: setMarks.of(marks) });
}

const setMarks = StateEffect.define<Mark[]>();

/** Marks follow their text as the cell is edited, and go when their own line changes. */
const marksField = StateField.define<{ marks: Mark[]; byLine: Map<number, Mark[]> }>({
  create: () => ({ marks: [], byLine: new Map() }),
  update(value, transaction) {
    const marks = transaction.effects.find((effect) => effect.is(setMarks))?.value ?? value.marks;
    if (marks === value.marks && !transaction.docChanged) return value;
    const lines = transaction.newDoc.toJSON();
    const byLine = new Map<number, Mark[]>();
    for (const mark of marks) {
      const line = locate(mark, lines);
      if (line !== undefined) byLine.set(line, [...(byLine.get(line) ?? []), mark]);
    }
    return { marks, byLine };
  },
});

function marksAt(state: EditorState, position: number): Mark[] {
  return state.field(marksField).byLine.get(state.doc.lineAt(position).number) ?? [];
}

function gravest(marks: Mark[]): Mark["kind"] | undefined {
  return (Object.keys(KINDS) as Mark["kind"][]).find((kind) => marks.some((mark) => mark.kind === kind));
}

class Glyph extends GutterMarker {
  constructor(readonly kind: Mark["kind"]) {
    super();
  }

  eq(other: Glyph): boolean {
    return other.kind === this.kind;
  }

  toDOM(): Node {
    const glyph = document.createElement("span");
    glyph.className = `jitnb-mark jitnb-mark-${this.kind}`;
    glyph.textContent = KINDS[this.kind].glyph;
    return glyph;
  }
}

const glyphs = gutter({
  class: "jitnb-gutter",
  lineMarker(view, line) {
    const kind = gravest(marksAt(view.state, line.from));
    return kind ? new Glyph(kind) : null;
  },
  lineMarkerChange: ({ startState, state }) => startState.field(marksField, false) !== state.field(marksField),
});

const underlines = EditorView.decorations.compute([marksField], (state) => {
  const ranges = [...state.field(marksField).byLine].map(([number, marks]) => {
    const line = state.doc.line(number);
    const underline = Decoration.mark({ class: `jitnb-underline jitnb-underline-${gravest(marks)}` });
    return underline.range(line.to - line.text.trimStart().length, line.to);
  });
  return Decoration.set(ranges, true);
});

/** CodeMirror's own tooltips skip the gutter and are clipped by the cell, so this one hangs from the page. */
const hover = ViewPlugin.define((view) => {
  const tip = document.createElement("div");
  tip.className = "jitnb-tip";
  tip.role = "tooltip";
  const hide = () => tip.remove();
  const show = ({ target }: MouseEvent) => {
    const marked = target instanceof Element ? target.closest(".jitnb-mark, .jitnb-underline") : null;
    if (!marked) return hide();
    const box = marked.getBoundingClientRect();
    const line = view.lineBlockAtHeight((box.top + box.bottom) / 2 - view.documentTop);
    // A helper's line may break in each of its callers, and a line may recompile many times: say the latest few, once.
    const distinct = new Map(marksAt(view.state, line.from).map((mark) => [mark.message, mark]));
    render([...distinct.values()].slice(-4).map(explain), tip);
    document.body.append(tip);
    const fitsBelow = box.bottom + tip.offsetHeight + 8 < window.innerHeight;
    tip.style.top = `${fitsBelow ? box.bottom + 4 : box.top - tip.offsetHeight - 4}px`;
    tip.style.left = `${Math.max(0, Math.min(box.left, window.innerWidth - tip.offsetWidth - 8))}px`;
  };
  const alive = new AbortController();
  view.dom.addEventListener("mouseover", show, alive);
  for (const type of ["mouseleave", "mousedown", "keydown", "wheel"]) view.dom.addEventListener(type, hide, alive);
  return {
    destroy() {
      alive.abort();
      hide();
    },
  };
});

function explain({ kind, inside, message, hint }: Mark) {
  return (
    <p>
      <span class={`jitnb-mark jitnb-mark-${kind}`}>{KINDS[kind].glyph}</span> <b>{KINDS[kind].title}:</b> {message}
      {inside && <span class="jitnb-tip-hint">In {inside}</span>}
      {hint && <span class="jitnb-tip-hint">{hint}</span>}
    </p>
  );
}
