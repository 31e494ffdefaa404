"""Timing kernels and links. Nothing here knows of a folder.

    kernel_spec ─> plan ─> measurement ─> SampleBatch ─> readings, quality
                            │  └─ sampler, rounds, design: what to time next
                            └─ processes ═> worker ─> checking, timer, operands

Each worker is a process, and all measure at once. The calling process only hands out batches of
shapes, takes in their timings, and replaces a worker that a kernel has crashed or hung.
"""
