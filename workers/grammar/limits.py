"""What one grammar may cost a worker."""

MAX_GRAMMAR_BYTES = 2**20
MAX_CHOICES = 10_000

CPU_LIMIT_S = 3.0
"""A process is killed if compiling its grammar, or one mask, takes more CPU time than this."""
FULL_PRIORITY_S = 0.05
"""A process that takes more CPU time than this for either gets `SLOW_NICENESS`."""
SLOW_NICENESS = 10
"""Beside a busy rank this leaves it a tenth of a core. At 19, a large schema would time out."""
MEMORY_LIMIT_BYTES = 2**30
SLOW_PROCESSES = 4
"""How many such processes may be stuck on one answer at once, which bounds their memory."""
ANSWER_TIMEOUT_S = 60.0
"""A process that owes an answer and is silent for this long counts as crashed."""
IDLE_PROCESSES = 16
"""How many processes are kept, with their compiled grammars, after their sequences have ended."""
