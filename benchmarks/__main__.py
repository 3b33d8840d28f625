"""Every benchmark, in one run. Leave the machine otherwise idle."""

from benchmarks import change_point, command, features, fit, learners, nuts, scaling, scene, smile, video
from benchmarks.timing import machine

if __name__ == "__main__":
    print(machine())
    for benchmark in (smile, change_point, scaling, command, nuts, fit, learners, video, scene, features):
        benchmark.main()
