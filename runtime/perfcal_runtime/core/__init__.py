"""The scheduling core: tasks, handles, coherence and the scheduler. It has no thread or clock."""
