#pragma once

/* A new temporary folder, and deleting it with all that it holds. */
char *scratch_make(void);
void scratch_remove(char *path);
