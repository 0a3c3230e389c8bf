"""`ab.LargeDict`: a log-structured merge tree whose pages are rows of the store.

    mapping.py     the public class
    entries.py     recent entries in memory, over older ones in pages
    table.py       the older ones: shards of segments, and when those are merged
    segments.py    one sorted run of pages, with its Bloom filter
    positions.py   the order of keys

Pages are written in the commit that removes their entries from memory, and are never changed. So
the store's transaction is the only recovery that there is.
"""
