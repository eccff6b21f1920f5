"""The closing line of `specdec generate`."""

from dataclasses import dataclass

from specdec.engine.job import Result
from specdec.options import Options


@dataclass
class Summary:
    options: Options
    lines: int = 0
    tokens: int = 0
    passes: int = 0
    at_limit: int = 0
    truncated: int = 0
    failed: int = 0
    seconds: float = 0.0
    # Inputs whose output an earlier run had written.
    resumed: int = 0
    waits: bool = False

    def add(self, result: Result) -> None:
        self.lines += 1
        self.tokens += len(result.token_ids)
        self.passes += result.passes
        self.at_limit += result.finish_reason == "length"
        self.truncated += result.source_truncated

    def __str__(self) -> str:
        unit = "sample" if (self.options.num_samples or 1) > 1 else "line"
        parts = [f"{self.lines} {unit}{'' if self.lines == 1 else 's'}", f"{self.tokens} tokens"]
        if self.passes:
            parts.append(f"{self.tokens / self.passes:.2f} tokens per pass")
            parts.append(f"{self.tokens / self.seconds:.1f} tokens per second")
        counts = {
            "hit the length limit (see --max-new-tokens)": self.at_limit,
            "had a truncated source": self.truncated,
            "failed and got empty output": self.failed,
            "done by an earlier run": self.resumed,
        }
        parts += [f"{count} {what}" for what, count in counts.items() if count]
        if self.options.is_random:
            parts.append(f"sampled with --seed {self.options.seed}")
        if self.options.lossy_rule:
            parts.append(f"{self.options.lossy_rule} (lossy)")
        if self.waits:
            parts.append("the output waits for torchrun's other processes")
        return ", ".join(parts)
