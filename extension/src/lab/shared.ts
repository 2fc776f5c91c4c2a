/** JupyterLab's own copies of the packages that the extension imports. build.js points those imports here. */

interface Offer {
  get(): Promise<() => unknown>;
  loaded?: unknown;
}

/** What JupyterLab and its extensions offer each other, by package and then version. */
export type ShareScope = Record<string, Record<string, Offer> | undefined>;

export const borrowed = new Map<string, unknown>();

export async function borrow(scope: ShareScope, name: string): Promise<void> {
  const offers = Object.entries(scope[name] ?? {})
    .sort(([a], [b]) => b.localeCompare(a, "en", { numeric: true }))
    .map(([, offer]) => offer);
  // The copy in use, or else the newest, which is the one that everybody else will choose.
  const chosen = offers.find((offer) => offer.loaded) ?? offers.at(0);
  if (!chosen) throw new Error(`jitnb needs ${name}, which this application does not provide.`);
  borrowed.set(name, (await chosen.get())());
}
