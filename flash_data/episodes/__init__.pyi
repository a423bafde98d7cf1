from .policy import Policy as Policy
from .sources.lerobot import LeRobot as LeRobot
from .sources.windows import Windows as Windows
from .statistics.measure import measure_stats as measure_stats
