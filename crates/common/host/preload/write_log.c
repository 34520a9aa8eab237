// Appends the paths below UMBEL_WRITE_ROOT that are about to change to the file UMBEL_WRITE_LOG.

#include "preload.h"

// A path is appended for each call, so that its reader may empty the log at any time. It starts
// with the root as the variable spells it.
void log_write(const char *resolved) {
    const char *log = getenv("UMBEL_WRITE_LOG"), *root = getenv("UMBEL_WRITE_ROOT");
    char line[PATH_MAX];
    if (!log || !root || !resolve(root, line) || !starts_with(resolved, line)) return;
    const char *inside = resolved + strlen(line);
    int root_length = strlen(root);
    while (root_length && root[root_length - 1] == '/') root_length--;
    if (inside[0] != '/' || (resolve(log, line) && strcmp(line, resolved) == 0)) return;
    int length = snprintf(line, PATH_MAX, "%.*s%s", root_length, root, inside);
    if (length >= PATH_MAX) return;
    int file = raw_open(AT_FDCWD, log, O_WRONLY | O_APPEND | O_CREAT, 0600);
    if (file < 0) return;
    syscall(SYS_write, file, line, length + 1);
    syscall(SYS_close, file);
}
