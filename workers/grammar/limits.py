"""What one grammar may cost a worker."""

MAX_GRAMMAR_BYTES = 2**20
MAX_CHOICES = 10_000

CPU_LIMIT_S = 3.0
"""A process is killed if compiling its grammar, or one mask, takes more CPU time than this."""
SLOW_COMPILE_S, SLOW_MASK_S = 0.3, 0.05
"""An answer is slow once it has taken this much CPU time. 128 ordinary tools compile in 0.1 s."""
SLOW_NICENESS = 10
"""What a slow answer adds to its process's niceness. On a rank's core, it then gets a tenth."""
SLOW_PROCESSES = 4
"""How many processes may be at work on slow answers at once."""
TURN_S = 0.5
"""A new grammar keeps the next one waiting until its first mask, but for no longer than this."""

MEMORY_LIMIT_BYTES = 2**30
"""The most memory that one process may take."""
TOTAL_MEMORY_BYTES = 2**31
"""The most that all processes may take, not counting what they share with the fork server."""
IDLE_MEMORY_BYTES = 2**25
"""A process that holds more than this is not kept idle."""

ANSWER_TIMEOUT_S = 60.0
"""A process that owes an answer and is silent for this long counts as crashed."""
IDLE_PROCESSES = 16
"""How many processes are kept, with their compiled grammars, after their sequences have ended."""
