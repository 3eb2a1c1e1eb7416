"""Several students from one cache, with no teacher: python pipelines/several_students.py CACHE VAL STUDENTS..."""

import sys

import logitcache

if __name__ == "__main__":
    cache, val, *students = sys.argv[1:]
    result = logitcache.distill(logitcache.DistillConfig(student=students, cache=cache, val=val))
    for name, run in zip(students, result.runs if len(students) > 1 else [result]):
        print(f"{name:<30}{run.macs / 1e6:>10,.1f} M MACs  top-1 {run.top1:.1f}" if run.model else run.error)
