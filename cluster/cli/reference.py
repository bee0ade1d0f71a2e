"""Prints docs/flags.md from the settings model."""

from itertools import groupby, starmap

from ..config.settings import flag_name
from ..config.vllm_flags import REASONS, VllmFlag
from .flags import FLAGS, Flag

_INTRODUCTION = """\
# Engine flags

<!-- Made by python -m podserve.cluster.cli.reference > docs/flags.md -->

`podserve serve`, `batch`, `plan`, `compile` and `manifest` all take these flags. Where vLLM has a
flag, it is spelled the same; [from-vllm.md](from-vllm.md) says what differs.

| To write | Forms |
|---|---|
| The model | `podserve serve MODEL`, or `--model MODEL` |
| A value | `--max-num-seqs 8`, `--max-num-seqs=8`, `--max_num_seqs 8` |
| A switch | `--enforce-eager`, `--no-enforce-eager`, `--enforce-eager=false` |
| Several values | `--served-model-name a b`, or the flag once for each |
| An object | `--limit-mm-per-prompt '{"image": 2}'`, or `--limit-mm-per-prompt.image 2` |

A flag that takes one value and is given two different ones is refused. All that is wrong with the
flags comes in one message.

`--config FILE` reads the same names from YAML, and a flag on the command line wins over the file.
A setting that is text keeps its spelling, so `revision: 0123456` needs no quotes. The `args` of a
Ray Serve application take the same names. Ray reads that file itself, so quote such text there.

```yaml
model: meta-llama/Llama-3.1-8B-Instruct
tpu: v6e-4
max-model-len: 8192
enable-prefix-caching: false
served-model-name: [llama, default]
```

| Environment variable | Use |
|---|---|
| `PODSERVE_API_KEY` | The key, when there is no `--api-key`. `VLLM_API_KEY` comes after it. |
| `PODSERVE_ADMIN_KEY` | The admin key, when there is no `--admin-key`. |
| `HF_TOKEN` | Opens gated and private models on the hub. |
| `HF_HUB_OFFLINE=1` | Starts from the cache, and takes a file that it lacks for absent. |
| `RAY_ADDRESS` | The Ray cluster to join, when there is no `--ray-address`. |
"""

_VLLM_INTRODUCTION = """\
## Other flags of vLLM

A flag that asks for what is already so, or only tunes vLLM's insides, passes. It changes nothing,
and one notice at the start names all such flags. A flag that would change answers, capacity or
security is refused, and so is one that this page does not list. Some pass only with the values
that are shown.

| Passes | Refused | What podserve does |
|---|---|---|"""


def reference_page() -> str:
    lines = [_INTRODUCTION]
    for group, flags in groupby(FLAGS.values(), key=lambda flag: flag.group):
        lines += [f"## {group}", "", "| Flag | Default | Meaning |", "|---|---|---|"]
        lines += [*map(_row, flags), ""]
    lines += [_VLLM_INTRODUCTION, *starmap(_vllm_row, REASONS.items())]
    return "\n".join(lines) + "\n"


def _vllm_row(reason: str, flags: dict[str, VllmFlag]) -> str:
    passing = [
        f"`{_passing_form(name, flag)}`" for name, flag in flags.items() if flag.passing != ()
    ]
    refused = [
        f"`{flag_name(name)}`"
        for name, flag in flags.items()
        if flag.passing == () or (flag.kind == "switch" and not flag.passes(True))
    ]
    return f"| {', '.join(passing)} | {', '.join(refused)} | {reason} |"


def _passing_form(name: str, flag: VllmFlag) -> str:
    if flag.passing is None:
        return flag_name(name)
    if flag.kind == "switch":
        return flag_name(f"no_{name}")
    return flag_name(name) + ("." if flag.kind == "object" else " ") + r"\|".join(flag.passing)


def _row(flag: Flag) -> str:
    first, *others = flag.spellings
    usage = f"{first} {flag.placeholder}".strip().replace("|", r"\|")
    spellings = ", ".join(f"`{each}`" for each in (usage, *others))
    return f"| {spellings} | {flag.default} | {flag.description} |"


if __name__ == "__main__":
    print(reference_page(), end="")
