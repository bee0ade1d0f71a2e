"""What this machine's processor is."""

from pathlib import Path


def processor_info() -> dict[str, str]:
    """The kernel's description of the first core, such as its `model name` and its `flags`."""
    lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
    return {name.strip(): value.strip() for name, _, value in (x.partition(":") for x in lines)}
