import js from "@eslint/js";
import typescript from "typescript-eslint";

const MARKUP = "/^(dangerouslySetInnerHTML|innerHTML|outerHTML|insertAdjacentHTML)$/";

export default typescript.config({ ignores: ["labextension"] }, js.configs.recommended, {
  files: ["src/**/*.{ts,tsx}"],
  extends: [typescript.configs.recommendedTypeChecked],
  languageOptions: { parserOptions: { projectService: true, tsconfigRootDir: import.meta.dirname } },
  rules: {
    eqeqeq: "error",
    // Reports are full of users' text. It stays text because nothing here can turn a string into markup.
    "no-restricted-syntax": [
      "error",
      { selector: `:matches(Identifier, JSXIdentifier)[name=${MARKUP}]`, message: "Build elements, not markup." },
    ],
    "no-restricted-globals": ["error", "fetch", "XMLHttpRequest", "WebSocket"],
  },
});
