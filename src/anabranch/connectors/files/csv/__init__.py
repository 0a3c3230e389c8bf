"""CSV as spreadsheets and people save it.

source, sink        reading and writing
layout, header      guess a file's delimiter, header and padding from its first lines
quotes              whether a line starts inside a quoted field
parsing, cells      lines to records, and cells to the user's types
columns             reading into columns
"""
