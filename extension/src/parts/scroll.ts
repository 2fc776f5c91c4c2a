import { useLayoutEffect, useRef } from "preact/hooks";

import { useBoard } from "../links";

/** A ref for a scrolling box that brings its first lit row into view when the selection changes. The notebook stays still. */
export function useScrollToLit() {
  const ref = useRef<HTMLDivElement>(null);
  useLayoutEffect(() => {
    const box = ref.current;
    if (!box) return;
    const { top, height } = box.getBoundingClientRect();
    const rows = [...box.querySelectorAll('[data-lit="true"]')].map((row) => row.getBoundingClientRect());
    const isInView = (row: DOMRect) => row.top >= top + 24 && row.bottom <= top + height;
    if (rows.length > 0 && !rows.some(isInView)) box.scrollTop += rows[0].top - top - height / 2;
  }, [JSON.stringify(useBoard().selection)]);
  return ref;
}
