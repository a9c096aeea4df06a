/* Tells a stuck thread from a busy one, for the watchdog.
 *
 * A thread marks each piece of its work. However long that takes, it is healthy while the thread's
 * CPU time grows, as it does with every read that comes back. A thread that stands still may be
 * waiting for such long work, and so is stuck only while there is none. */
#pragma once

/* `what` is a literal that completes "a thread that ...". Both calls are nearly free. */
void watchdog_begin(const char *what);
void watchdog_end(void);

/* To call at a steady pace. Gives `what` of a thread that has been stuck for this many calls, or
 * NULL. Counting calls, not time, makes a pause of the whole process harmless. */
const char *watchdog_find_stuck(unsigned checks);
