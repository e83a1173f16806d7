"""From the changes that a format has parsed to typed Arrow events, each with its place in the source's log.

Nothing here touches a file or a table, and no value is rounded or cut to make it fit a type.
"""
