"""Run a live job's first steps on columns, where a reader has many lines of JSON at once.

shortcut    decides, for each batch of lines, whether to try
route       finds the steps after a source that are translated
advancing   runs them on one batch
"""
