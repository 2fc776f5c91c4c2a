/** Zoom and pan for a drawing. It lies in an ordinary scrolling box, so that scroll bars, the wheel and touch work as usual. */
import { useLayoutEffect, useRef, useState } from "preact/hooks";

import { BOX_HEIGHT } from "./layout";

const STEP = 1.3;
const STRIP = 300;
const clamp = (value: number, least: number, most: number) => Math.max(least, Math.min(value, most));

interface Point {
  x: number;
  y: number;
}

/** `drawing` names what is drawn: the viewport starts afresh when it changes. */
export function useViewport({ width, height }: { width: number; height: number }, drawing: string) {
  const ref = useRef<HTMLDivElement>(null);
  const [scale, setScale] = useState(1);
  // A point of the drawing, and where in the box it must be once the new scale is drawn.
  const pinned = useRef<{ point: Point; at: Point }>();
  const dragged = useRef(0);
  const [scrolled, setScrolled] = useState(0); // in whole strips, so that most scrolling redraws nothing

  /** Where the drawing's origin is within the box. It is centred when it is the smaller. */
  const origin = (box: HTMLElement): Point => ({
    x: Math.max(0, (box.clientWidth - width * scale) / 2) - box.scrollLeft,
    y: -box.scrollTop,
  });
  const middle = (box: HTMLElement): Point => ({ x: box.clientWidth / 2, y: box.clientHeight / 2 });
  const place = (box: HTMLElement, point: Point, at: Point) =>
    box.scrollTo(point.x * scale - at.x, point.y * scale - at.y);

  const zoom = (to: number, pointer?: Point) => {
    if (!ref.current) return;
    const [at, { x, y }] = [pointer ?? middle(ref.current), origin(ref.current)];
    pinned.current = { point: { x: (at.x - x) / scale, y: (at.y - y) / scale }, at };
    setScale(clamp(to, 0.05, 3));
  };
  useLayoutEffect(() => {
    if (ref.current && pinned.current) place(ref.current, pinned.current.point, pinned.current.at);
    pinned.current = undefined;
  }, [scale]);
  useLayoutEffect(() => {
    const box = ref.current;
    if (!box) return;
    // Shrink to fit the width, but not past reading. A box that is not yet in the page has no width to go by.
    const first = box.clientWidth > 0 ? clamp(box.clientWidth / width, 0.75, 1) : 1;
    box.scrollTo((width * scale - box.clientWidth) / 2, 0);
    setScale(first);
  }, [drawing]);

  return {
    size: { width: width * scale, height: height * scale },
    zoomIn: () => zoom(scale * STEP),
    zoomOut: () => zoom(scale / STEP),
    fit: () => ref.current && zoom(Math.min(ref.current.clientWidth / width, ref.current.clientHeight / height, 1)),
    /** Whether anything between these heights is in view or nearly. A thousand nodes are too many to keep in the page. */
    isNear: (top: number, bottom: number) =>
      bottom * scale >= (scrolled - 1) * STRIP &&
      top * scale <= (scrolled + 2) * STRIP + (ref.current?.clientHeight ?? 600),
    wasDragged: () => dragged.current > 4,
    /** Bring a box into view, unless it is there already. */
    reveal(point: Point | undefined): void {
      const box = ref.current;
      if (!box || !point) return;
      const [x, y] = [origin(box).x + point.x * scale, origin(box).y + point.y * scale];
      const isInView = x > 40 && x < box.clientWidth - 40 && y >= 0 && y + BOX_HEIGHT * scale < box.clientHeight;
      if (!isInView) place(box, point, middle(box));
    },
    props: {
      ref,
      onWheel(event: WheelEvent) {
        if (!ref.current || !(event.ctrlKey || event.metaKey)) return; // a plain wheel scrolls
        event.preventDefault();
        const { left, top } = ref.current.getBoundingClientRect();
        zoom(scale * Math.exp(-clamp(event.deltaY, -50, 50) / 200), {
          x: event.clientX - left,
          y: event.clientY - top,
        });
      },
      onScroll: () => setScrolled(Math.floor((ref.current?.scrollTop ?? 0) / STRIP)),
      onMouseDown: () => (dragged.current = 0),
      onMouseMove({ buttons, movementX, movementY }: MouseEvent) {
        if (buttons !== 1) return;
        dragged.current += Math.abs(movementX) + Math.abs(movementY);
        ref.current?.scrollBy(-movementX, -movementY);
      },
    },
  };
}
