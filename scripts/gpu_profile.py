#!/usr/bin/env python
"""Profile one decode, without drafts and with them, and list its kernels by their time.

On a CPU, it lists PyTorch's operators in place of the kernels.
"""

import argparse
from collections import defaultdict

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

import specdec
from specdec.evaluation.harness import Measurement
from specdec.evaluation.harness.ours import Ours
from specdec.evaluation.markdown import Row, markdown, number
from specdec.options import FLOATS, Options

MOST_KERNELS, NAME_WIDTH = 20, 70


def kernel_times(system: Ours, text: str) -> dict[str, list[float]]:
    """The microseconds of each launch, by the kernel's name."""
    on_gpu = system.generator.backend.device.type == "cuda"
    activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if on_gpu else [])]
    with profile(activities=activities, acc_events=True) as profiler:
        system([text], is_timed=False)
    times = defaultdict(list)
    for event in profiler.events():
        if event.is_user_annotation:  # a region, whose time is that of its kernels again
            continue
        if not on_gpu:
            times[event.name].append(event.self_cpu_time_total)
        elif event.device_type == DeviceType.CUDA:
            times[event.name].append(event.device_time_total)
    return times


def section(title: str, cost: Measurement, times: dict[str, list[float]]) -> str:
    total = sum(map(sum, times.values()))
    parts = ", ".join(f"{part} {1000 * seconds:.2f}" for part, seconds in cost.parts.items())
    about = (
        f"{cost.tokens} tokens in {cost.passes} passes took {1000 * cost.seconds:.2f} ms without "
        f"the profiler ({parts}). Under it, {sum(map(len, times.values()))} launches took "
        f"{total / 1000:.2f} ms."
    )
    rows: list[Row] = [
        {
            "Kernel": name[:NAME_WIDTH],
            "Launches": str(len(own)),
            "µs each": number(sum(own) / len(own), 1),
            "µs in all": number(sum(own), 0),
            "Share": f"{sum(own) / total:.0%}",
        }
        for name, own in sorted(times.items(), key=lambda item: -sum(item[1]))[:MOST_KERNELS]
    ]
    table = markdown(rows) if rows else "The profiler saw no kernel: is CUPTI missing?"
    return f"## {title}\n\n{about}\n\n{table}\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--drafter", required=True)
    parser.add_argument("--text", default="Two young men are sitting on a bench beside a lake.")
    parser.add_argument("--device", default="cuda", type=torch.device)
    parser.add_argument("--dtype", default="float32", choices=FLOATS)
    parser.add_argument("--block-size", type=int, default=8)
    parser.add_argument("--max-new-tokens", type=int, default=64)
    flags = parser.parse_args()

    plain = specdec.load(flags.model, drafter="none", device=flags.device, dtype=flags.dtype)
    drafted = Options(max_new_tokens=flags.max_new_tokens, block_size=flags.block_size)
    systems = {
        "greedy": Ours(plain, drafted.without_drafts()),
        f"strict, k = {flags.block_size}": Ours(plain.with_drafter(flags.drafter), drafted),
    }
    # The timings come first. They record the graphs, and a profiler slows later launches too.
    costs = {name: system([flags.text]) for name, system in systems.items()}
    for name, system in systems.items():
        print(section(f"{name}, {flags.dtype}", costs[name], kernel_times(system, flags.text)))


if __name__ == "__main__":
    main()
