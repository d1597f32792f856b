"""Semantic search that keeps its deadlines while an index is built behind it.

MiniLM is split between ONNX Runtime and OpenVINO. Passages are embedded at low priority, straight into an index in
shared memory. Each query is embedded at high priority, and its pending output feeds a small ranking model.
"""

import asyncio
import statistics
import time

import onnx.parser
import tokenizers

import nnsched
import real_models
from nnsched import Priority

WIDTH = 384
BATCH = 4
DEADLINE = 0.25
# The last three of MiniLM's six layers start about here.
SECOND_HALF = 330

PASSAGES = [
    "Sourdough rises because wild yeast ferments the sugars in flour.",
    "The Moon's gravity pulls on the oceans and causes the tides.",
    "A flat bicycle tyre can be mended with a patch and some glue.",
    "Bees tell each other where flowers are by dancing in the hive.",
    "Compound interest makes savings grow faster the longer they are left.",
    "A cold front often brings thunderstorms and a sudden drop in temperature.",
    "Vaccines train the immune system to recognise a virus before it arrives.",
    "The violin has four strings, tuned in fifths, and is played with a bow.",
    "In chess, castling moves the king to safety and brings a rook into play.",
    "Tomato plants need full sun, regular watering and a stake to lean on.",
    "A compiler translates source code into instructions that a processor can run.",
    "Marathon runners eat plenty of carbohydrates in the days before a race.",
    "Roman aqueducts carried water to cities using nothing but a gentle slope.",
    "Cats purr when they are content, and sometimes when they are in pain.",
    "Solar panels turn sunlight into electricity with thin wafers of silicon.",
    "Jet lag eases sooner if you get daylight in the morning after a long flight.",
]
QUERIES = [
    "why does the sea level change during the day?",
    "how do I fix a puncture?",
    "what makes bread dough expand?",
    "how do insects communicate?",
    "I feel tired after travelling across time zones",
]
# A real index has many more passages. Indexing these again and again keeps the devices as busy.
PASSES = 12

MEAN_OF_TOKENS = """
    last = Constant<value_ints = [2]>()
    middle = Constant<value_ints = [1]>()
    flags = Cast<to = 1>(mask)
    weights = Unsqueeze(flags, last)
    kept = Mul(tokens, weights)
    total = ReduceSum<keepdims = 0>(kept, middle)
    vectors = LpNormalization(total)
"""
HEADER = '<ir_version: 8, opset_import: ["": 17]>'
POOLER = f"{HEADER} pooler(float[B, T, {WIDTH}] tokens, int64[B, T] mask) => (float[B, {WIDTH}] vectors) {{ {MEAN_OF_TOKENS} }}"  # noqa: E501
RANKER = f"""{HEADER}
ranker(float[1, T, {WIDTH}] tokens, int64[1, T] mask, float[N, {WIDTH}] index) => (float[1, 2] scores, int64[1, 2] rows)
{{
    {MEAN_OF_TOKENS}
    cosines = Gemm<transB = 1>(vectors, index)
    two = Constant<value_ints = [2]>()
    scores, rows = TopK(cosines, two)
}}"""


def load_tokenizer():
    tokenizer = tokenizers.Tokenizer.from_file(str(real_models.minilm_tokenizer()))
    tokenizer.padding = tokenizers.Padding()
    encode = tokenizer.compile().encode_batch

    def tokenize(texts):
        encodings = encode(texts)
        return {
            "input_ids": [each.ids for each in encodings],
            "attention_mask": [each.attention_mask for each in encodings],
            "token_type_ids": [each.type_ids for each in encodings],
        }

    return tokenize


def summary(results):
    times = [result.timing.total * 1000 for result in results]
    return f"{len(times):3} requests, median {statistics.median(times):6.1f} ms, slowest {max(times):6.1f} ms"


async def main():
    tokenize = load_tokenizer()
    async with nnsched.Runtime(["onnxruntime", "openvino"]) as runtime:
        encoder = await runtime.compile(
            real_models.minilm(), placement=lambda op: "onnxruntime" if op.index < SECOND_HALF else "openvino"
        )
        pooler = await runtime.compile(onnx.parser.parse_model(POOLER), devices=["onnxruntime"])
        ranker = await runtime.compile(onnx.parser.parse_model(RANKER), devices=["onnxruntime"])
        print(f"MiniLM's plan:\n{encoder.plan}\n")

        def build(index):
            for start in range(0, len(PASSAGES), BATCH):
                inputs = tokenize(PASSAGES[start : start + BATCH])
                encoding = encoder.submit(inputs, priority=Priority.LOW)
                yield pooler.submit(
                    {"tokens": encoding["last_hidden_state"], "mask": inputs["attention_mask"]},
                    into={"vectors": index[start : start + BATCH]},
                    priority=Priority.LOW,
                )

        index, spare = (runtime.empty((len(PASSAGES), WIDTH), "float32") for _ in range(2))
        started = time.monotonic()
        background = list(build(index))
        indexed = nnsched.Fence.merge(*(execution.fence for execution in background))
        background += [execution for _ in range(PASSES - 1) for execution in build(spare)]
        await indexed.wait()

        answered = []
        for query in QUERIES:
            inputs = tokenize([query])
            # The ranker lends its priority and deadline to the encoding that it waits for.
            encoding = encoder.submit(inputs, priority=Priority.LOW)
            try:
                result = await ranker.run(
                    {"tokens": encoding["last_hidden_state"], "mask": inputs["attention_mask"], "index": index},
                    priority=Priority.HIGH,
                    timeout=DEADLINE,
                )
            except nnsched.DeadlineMissedError as error:
                encoding.cancel()
                print(f"{query}\n    {error}")
                continue
            answered.append(result)
            print(f"{query}  ({result.timing.total * 1000:.0f} ms)")
            for score, row in zip(result["scores"][0], result["rows"][0], strict=True):
                print(f"    {score:.2f}  {PASSAGES[row]}")

        batches = [await execution for execution in background]
        rate = PASSES * len(PASSAGES) / (time.monotonic() - started)
        print(f"\nindexing, low priority: {summary(batches)}; {rate:.0f} passages a second")
        if answered:
            print(f"queries, high priority: {summary(answered)}; deadline {DEADLINE * 1000:.0f} ms")


if __name__ == "__main__":
    asyncio.run(main())
