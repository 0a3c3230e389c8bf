"""Read a user's function into an expression, and say what an expression needs of a record.

expressions     what a function becomes
allowed         the functions, methods, constants and classes that an expression may use
translating     calls and attributes; it begins with `translate`
bytecode        the instructions of one function, in each supported version of Python
fields          the fields of a record that an expression uses
skipping        whether a filter can be true of any record of a file, from its statistics
"""
