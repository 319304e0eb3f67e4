// What @genai-fi/nanogpt computes for a zip. Usage: node genai_peer.mjs PACKAGES REQUEST.json ANSWER.json
import { readFileSync, writeFileSync } from "node:fs";
import { createRequire } from "node:module";
import { join } from "node:path";
import { pathToFileURL } from "node:url";

const [packages, requestPath, answerPath] = process.argv.slice(2);
const { resolve } = createRequire(join(packages, "package.json"));
const load = (name) => import(pathToFileURL(resolve(name)));

// The library expects a browser. Its CPU backend omits the activation, so it runs on WebGPU.
const { create, globals } = await load("webgpu");
Object.assign(globalThis, globals, { self: globalThis, WorkerGlobalScope: class {} });
Object.defineProperty(globalThis, "navigator", { value: { gpu: create([]), userAgent: "node" } });
const { TeachableLLM } = await load("@genai-fi/nanogpt");
await TeachableLLM.selectBackend("webgpu");

const { zip, tokens, texts, turns } = JSON.parse(readFileSync(requestPath, "utf-8"));
const llm = TeachableLLM.loadModel(readFileSync(zip));
await new Promise((loaded, failed) => {
    llm.on("loaded", loaded);
    llm.on("error", failed);
});
const { model, tokeniser } = llm;
// The package does not export its copy of TensorFlow.js, whose engine makes tensors.
const ids = globalThis._tfengine.makeTensor(Int32Array.from(tokens), [1, tokens.length], "int32");
const answer = {
    logits: (await model.forward({ training: false }, ids).array())[0],
    texts: texts.map((text) => tokeniser.encode(text)),
    conversation: turns && tokeniser.encodeConversation(turns, false, true),
    adapters: model.listLoRAs(),
};
writeFileSync(answerPath, JSON.stringify(answer));
process.exit(0); // the device would keep the process alive
