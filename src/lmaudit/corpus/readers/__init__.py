"""Read files as records.

files, streams, limits   find files and open them within the limits
signatures               recognize content that is not what a file's name says
json_values, tables,
columnar, warc           one parser for each format
conversations, records   parsed values -> records
"""
