/** Code with just enough colour to read by. One pattern serves Python, loops, Triton, LLVM and assembly. */

const KEYWORDS =
  "and as assert async await break class continue def define del elif else except False finally for from global if " +
  "import in is lambda None nonlocal not or pass raise ret return True try while with yield";

const TOKEN = new RegExp(
  [
    String.raw`(?<comment>#.*|^\s*(?:;|// ).*)`,
    String.raw`(?<string>"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*')`,
    String.raw`(?<number>\b\d[\w.]*)`,
    String.raw`(?<keyword>\b(?:${KEYWORDS.replaceAll(" ", "|")})\b)`,
  ].join("|"),
  "gm",
);

/** Colouring more than this makes too many elements to be worth it. */
const LONGEST_COLOURED = 60_000;

export function Code({ text }: { text: string }) {
  const pieces = [];
  let done = 0;
  for (const match of text.length > LONGEST_COLOURED ? [] : text.matchAll(TOKEN)) {
    const kind = Object.keys(match.groups ?? {}).find((name) => match.groups?.[name] !== undefined);
    pieces.push(text.slice(done, match.index), <span class={`jitnb-${kind}-token`}>{match[0]}</span>);
    done = match.index + match[0].length;
  }
  return (
    <code>
      {pieces}
      {text.slice(done)}
    </code>
  );
}

export function Listing({ text, label }: { text: string; label: string }) {
  return (
    <pre class="jitnb-listing" tabIndex={0} role="group" aria-label={label}>
      <Code text={text} />
    </pre>
  );
}
