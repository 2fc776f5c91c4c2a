/** Put a style sheet in the page, once however many dashboards ask. */
export function addStyles(name: string, text: string, page: Document | ShadowRoot = document): void {
  const parent = page instanceof ShadowRoot ? page : page.head;
  const style = parent.querySelector(`style[data-jitnb="${name}"]`) ?? document.createElement("style");
  style.setAttribute("data-jitnb", name);
  if (style.textContent !== text) style.textContent = text;
  if (!style.isConnected) parent.append(style);
}
