"""Follow growing files, through every kind of rotation.

A *log* is a path that the user's pattern matches. Over time it has many files: the current one, and
the rotated ones. Each file is a track, and keeps its position for as long as it exists in any form.

names       which file names are rotated names of a log
survey      list the files that are there now, and the log of each
content     read an open file, compressed or not
tracks      a file's stored position
resuming    go on from the positions of an earlier run
comparing   compare files with each other, and with what a track has read
matching    decide which file belongs to which track, and which are new
unseen      find files that came and went between two looks
known       a follower's tracks, and the files that it keeps open
looking     apply a survey and its matches to the tracks
reading     read a track's next records
tail        the follower, which repeats those steps
"""
