/**
 * The script that JupyterLab loads. A prebuilt extension is a module-federation container: an object that is
 * handed the shared packages (`init`) and then asked for its plugins (`get`). Those two functions are all of
 * the protocol, so they are written out here and the extension needs no webpack.
 */
import { borrow, type ShareScope } from "./shared";

declare global {
  interface Window {
    _JUPYTERLAB?: Record<string, unknown>;
  }
}

let scope: ShareScope = {};

(window._JUPYTERLAB ??= {}).jitnb = {
  init(offered: ShareScope) {
    scope = offered;
  },
  async get() {
    await Promise.all(SHARED_PACKAGES.map((name) => borrow(scope, name)));
    const { plugins } = await import("./plugins"); // only now can its imports be answered
    return () => ({ __esModule: true, default: plugins });
  },
};
