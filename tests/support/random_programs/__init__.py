"""Random programs, run under the simulator and compared with the plain class.

writer        writes the programs
sequential    judges calls that are made one after another

For calls that overlap:

scenario      a test case, as data
methods       writes the methods of each kind of scenario
generator     makes the scenario of a seed
running       runs a scenario, and records what its callers saw
tasks         runs a method of the plain class one access at a time
interleavings searches for an order of tasks that explains what the callers saw
checking      runs a scenario and judges it
shrinking     makes a failing scenario smaller
script        prints a scenario as a script that needs only anabranch
"""
