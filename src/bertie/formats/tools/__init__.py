"""The exports of labelling tools. Each reader turns one tool's records into our own columns.

A reader takes a table, and gives it back unchanged if it is not from that tool. The tools that
write files of their own kind (brat, Rasa, fastText, a folder a class) are opened in `sources.py`.
"""
