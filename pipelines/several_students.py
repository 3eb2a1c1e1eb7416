"""Several students from one cache, with no teacher: python pipelines/several_students.py CACHE VAL STUDENT..."""

import sys

import logitcache

if __name__ == "__main__":
    cache, val, *students = sys.argv[1:]
    results = {
        name: logitcache.distill(logitcache.DistillConfig(student=name, cache=cache, val=val)) for name in students
    }
    for name, result in sorted(results.items(), key=lambda item: item[1].macs):
        print(f"{name:<30}{result.macs / 1e6:>10,.1f} M MACs  top-1 {result.top1:.1f}  {result.model}")
