"""The same command, started many times, does the job once.

One rank holds a claim and **leads**: it alone lists the input, plans, and keeps the records. It posts each list of
tasks on a **board** in the output folder, and every rank, the leader too, is a **member** that takes tasks from there.
The board only avoids double work. If the leader is lost, another rank plans again from the records.
"""
