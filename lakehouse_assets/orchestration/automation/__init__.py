"""The sensors and schedules that launch runs.

They decide from what the tables record and start no JVM. A cursor is only a hint that saves work.
"""
