"""When a setting begins to act. Until then, runs that differ only in it are the same run."""

import math

from raysegda.config.schema import Config


def idle_steps(config: Config, key: str) -> int:
    """The steps after which the whole state is the same for this value as for any idler one."""
    teacher = config.teacher
    idle = {
        # The pass before step 1 is the same for every interval.
        "tcr.interval": config.tcr.interval,
        "teacher.interval": teacher.interval - 1,
        "teacher.max_interval": teacher.max_interval - 1,
        # The teacher is a plain mean until the momentum caps it.
        "teacher.momentum": math.floor(1 / max(1 - teacher.momentum, 1e-9)) - 2,
        "prn.replace_noisy": config.warmup_steps,
        "contrast.refined": config.warmup_steps,
    }.get(key, 0)
    return min(max(idle, 0), config.train.steps - 1) if isinstance(idle, int) else 0
