"""What `watch` and `bench` say of a 1B Llama's generation, beside a plain timer."""

import itertools

import torch
import transformers

import truelap
from benchmarks.common import print_table, print_target, seconds_for

TOKENS = 48


def llama() -> torch.nn.Module:
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
    config = transformers.LlamaConfig(**sizes, num_key_value_heads=8, tie_word_embeddings=True)
    with torch.device("cuda"):
        return transformers.LlamaForCausalLM(config).bfloat16().eval()


def main() -> None:
    model, new_lengths, calls = llama(), itertools.count(60, 60), []

    def generate(length: int) -> None:
        calls.append(length)
        ids = torch.ones(1, length, dtype=torch.long, device="cuda")
        model.generate(ids, max_new_tokens=TOKENS, min_new_tokens=TOKENS, pad_token_id=0)

    rows, runs = [], []
    for plans in (True, False):
        torch.backends.cuda.enable_cudnn_sdp(plans)
        with truelap.watch() as w:
            for _ in range(2):
                generate(next(new_lengths))
        runs.append(run := w.result)
        plain, made = seconds_for(generate, next(new_lengths)) / TOKENS, run.generation
        times = (f"{1e3 * time:.1f} ms" for time in (plain, made.per_token))
        rows.append([plans, *times, f"{made.bandwidth_share:.1%}", run.causes[0].name])
    print_table(["cuDNN's attention", "a token", "by watch", "bandwidth", "cause"], rows)
    real, said = runs[0].step.mean / runs[1].step.mean, runs[0].gain
    is_named = runs[0].causes[0].name == "shape-search"
    print_target("planning is named", f"said {said:.1f}x, for a real {real:.1f}x", is_named)

    torch.backends.cuda.enable_cudnn_sdp(True)
    calls.clear()
    timings = []
    took = seconds_for(
        lambda: timings.append(truelap.bench(lambda: generate(next(new_lengths)), explain=True))
    )
    call, codes = timings[0].wall.median, [finding.code for finding in timings[0].findings]
    print_table(
        ["a call", "bench(explain=True)", "calls", "findings"],
        [[f"{call:.1f} s", f"{took:.0f} s", len(calls), ", ".join(codes)]],
    )


if __name__ == "__main__":
    main()
