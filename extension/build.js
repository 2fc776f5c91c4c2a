// Bundles src/ into the files that the Python package ships. With --check, writes nothing and fails if they are stale.
import console from "node:console";
import { createHash } from "node:crypto";
import { existsSync, mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import process from "node:process";

import * as esbuild from "esbuild";

const root = import.meta.dirname;
const read = (path) => readFileSync(join(root, path), "utf8");
const json = (value) => JSON.stringify(value, null, 2) + "\n";
const { name, version, description, license } = JSON.parse(read("package.json"));

// Packages that JupyterLab lends at run time. A second copy of any of them would not work with its own.
const SHARED = [
  "@codemirror/state",
  "@codemirror/view",
  "@jupyterlab/docregistry",
  "@jupyterlab/notebook",
  "@jupyterlab/ui-components",
  "@lumino/widgets",
];

const borrowShared = {
  name: "borrow-shared",
  setup(build) {
    build.onResolve({ filter: /^@(codemirror|jupyterlab|lumino)\// }, ({ path }) =>
      SHARED.includes(path) ? { path, namespace: "shared" } : { errors: [{ text: `Add ${path} to SHARED.` }] },
    );
    build.onLoad({ filter: /./, namespace: "shared" }, ({ path }) => ({
      contents: `module.exports = require("./src/lab/shared").borrowed.get(${JSON.stringify(path)});`,
      resolveDir: root,
    }));
  },
};

// A style sheet is imported as a string, so that each bundle is one file.
const stylesAsText = {
  name: "styles-as-text",
  setup(build) {
    build.onLoad({ filter: /\.css$/ }, async ({ path }) => {
      const { outputFiles } = await esbuild.build({ entryPoints: [path], bundle: true, minify: true, write: false });
      return { contents: outputFiles[0].text, loader: "text" };
    });
  },
};

async function bundle(entry, format) {
  const { outputFiles } = await esbuild.build({
    absWorkingDir: root,
    entryPoints: [entry],
    format,
    bundle: true,
    minify: true,
    lineLimit: 400,
    target: "es2022",
    write: false,
    define: { SHARED_PACKAGES: JSON.stringify(SHARED) },
    plugins: [borrowShared, stylesAsText],
    banner: { js: `/*! Built from extension/${entry}. Includes Preact:\n\n${read("node_modules/preact/LICENSE")}*/` },
  });
  return outputFiles[0].text;
}

const lab = await bundle("src/lab/container.ts", "iife");
// Browsers are told to keep an extension's files for good, so the address must change when the content does.
const load = `static/remoteEntry.js?v=${createHash("sha256").update(lab).digest("hex").slice(0, 16)}`;
const jupyterlab = { extension: true, _build: { load, extension: "./extension" } };

const outputs = {
  "../jitnb/notebook/widgets/static/widget.js": await bundle("src/widget.tsx", "esm"),
  "../jitnb/notebook/widgets/static/page.js": await bundle("src/page.tsx", "iife"),
  "labextension/static/remoteEntry.js": lab,
  "labextension/package.json": json({ name, version, description, license, jupyterlab }),
  "labextension/install.json": json({ packageManager: "python", packageName: name }),
};

for (const [path, content] of Object.entries(outputs)) {
  if (existsSync(join(root, path)) && read(path) === content) continue;
  if (process.argv.includes("--check")) {
    console.error(`${path} is stale: run "npm run build" in extension/ and commit the result.`);
    process.exitCode = 1;
  } else {
    mkdirSync(dirname(join(root, path)), { recursive: true });
    writeFileSync(join(root, path), content);
  }
}
