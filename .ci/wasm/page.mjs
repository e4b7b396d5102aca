// Plays the page that hands files to a module. usage: page.mjs MODULE FILE...
import { webcrypto as crypto } from "node:crypto";
import { readFileSync } from "node:fs";

const [code, ...files] = process.argv.slice(2).map((path) => readFileSync(path));
const module = new WebAssembly.Module(code);
const memory = () => new Uint8Array(instance.exports.memory.buffer);

// Burn draws each parameter's id at random. Loading and multiplying must do without the rest of a browser.
const draw = (out, len) => crypto.getRandomValues(memory().subarray(out, out + len));
const imports = {};
for (const { module: from, name } of WebAssembly.Module.imports(module)) {
  (imports[from] ??= {})[name] = name.includes("getRandomValues") ? draw : () => {
    throw new Error(`${name} was called`);
  };
}
imports.page = {
  file_len: (index) => files[index].length,
  read_file: (index, out) => memory().set(files[index], out),
  print: (text, len) => console.error(new TextDecoder().decode(memory().subarray(text, text + len))),
};
const instance = new WebAssembly.Instance(module, imports);
const matrices = instance.exports.check();
console.log(`${matrices} matrices pass`);
process.exitCode = matrices > 0 ? 0 : 1;
