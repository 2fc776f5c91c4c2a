// What build.js provides.

declare module "*.css" {
  const text: string;
  export default text;
}

declare const SHARED_PACKAGES: string[];
