"""Every benchmark, in one run. Leave the machine otherwise idle."""

from benchmarks import command, fit, nuts, scaling, scene, smile, video
from benchmarks.timing import machine

if __name__ == "__main__":
    print(machine())
    for benchmark in (smile, scaling, command, nuts, fit, video, scene):
        benchmark.main()
