// Remembers the latest accesses that the kernel has denied, also those of C libraries, whose errors
// often name neither the path nor the cause. `denials.py` takes them.

#include "preload.h"

#define MOST_DENIALS 8

// Each is `r` or `w`, and then the absolute path.
static char denials[MOST_DENIALS][PATH_MAX];
static unsigned noted, taken;

void note_denial(int at, const char *path, enum use use) {
    // Python tries to store what it has compiled, and does not mind if it may not.
    if (errno != EACCES || is_null(path) || strstr(path, "__pycache__")) return;
    char start[PATH_MAX];
    if (find_start(at, path, start)) {
        char *denial = denials[__atomic_fetch_add(&noted, 1, __ATOMIC_RELAXED) % MOST_DENIALS];
        (void)!snprintf(denial, PATH_MAX, "%c%s%s%s", use == PASS ? 'r' : 'w', start,
                        path[0] == '/' ? "" : "/", path);
    }
    errno = EACCES;
}

// Returns the oldest that has not been taken, or null.
EXPORT const char *umbel_take_denial(void) {
    if (noted - taken > MOST_DENIALS) taken = noted - MOST_DENIALS;
    return taken == noted ? NULL : denials[taken++ % MOST_DENIALS];
}
