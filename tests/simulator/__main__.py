import sys

from tests.simulator.faults import scenario_from, scenario_with_domains

(scenario_with_domains if "--domains" in sys.argv[2:] else scenario_from)(int(sys.argv[1])).run(echo=True)
