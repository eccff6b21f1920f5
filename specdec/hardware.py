"""What this machine is called, for reports."""

import platform
import re
from pathlib import Path


def cpu_name() -> str:
    cpu_info = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.+)", cpu_info.read_text()) if cpu_info.exists() else []
    return names[0] if names else platform.processor() or platform.machine()
