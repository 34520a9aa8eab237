// Hands this library on to a program that is started with variables of its own.

#include "preload.h"

#include <spawn.h>

#define KEY "LD_PRELOAD="

static const char *own_path = "";

__attribute__((constructor)) static void find_own_path(void) {
    Dl_info facts;
    if (dladdr(&own_path, &facts) && facts.dli_fname) own_path = facts.dli_fname;
}

static size_t count(char *const *variables) {
    size_t found = 0;
    while (!is_null(variables) && variables[found]) found++;
    return found;
}

// The whole setting, or `NULL`.
static char *find(char *const *variables, const char *key) {
    for (size_t at = count(variables); at--;) {
        if (starts_with(variables[at], key)) return variables[at];
    }
    return NULL;
}

static const char *preloaded(char *const *variables) {
    return find(variables, KEY) ? find(variables, KEY) + strlen(KEY) : "";
}

static char *const *with_library(char *const *variables, char **copy, char *setting) {
    const char *others = preloaded(variables);
    // The process that holds the library may have ended.
    bool is_added = !strstr(others, own_path) && !syscall(SYS_faccessat, AT_FDCWD, own_path, R_OK);
    size_t kept = 0;
    for (size_t at = 0, all = count(variables); at < all; at++) {
        if (!is_added || !starts_with(variables[at], KEY)) copy[kept++] = variables[at];
    }
    strcat(strcat(strcat(strcpy(setting, KEY), others), others[0] ? ":" : ""), own_path);
    if (is_added) copy[kept++] = setting;
    copy[kept] = find(variables, PLACES "=") ? NULL : find(environ, PLACES "=");
    copy[kept + 1] = NULL;
    return copy;
}

#define START(name, ...)                                                                           \
    char *copy[count(variables) + 3];                                                              \
    char setting[sizeof KEY + strlen(preloaded(variables)) + 1 + strlen(own_path)];                \
    return NEXT(name)(__VA_ARGS__, with_library(variables, copy, setting))

EXPORT int execve(const char *path, char *const words[], char *const variables[]) {
    if (prepare_program(path, false, words)) return -1;
    START(execve, path, words);
}

EXPORT int execvpe(const char *name, char *const words[], char *const variables[]) {
    if (prepare_program(name, true, words)) return -1;
    START(execvpe, name, words);
}

EXPORT int execv(const char *path, char *const words[]) { return execve(path, words, environ); }

EXPORT int execvp(const char *name, char *const words[]) { return execvpe(name, words, environ); }

#define SPAWN(name, is_searched)                                                                   \
    EXPORT int name(pid_t *child, const char *path, const posix_spawn_file_actions_t *actions,     \
                    const posix_spawnattr_t *settings, char *const words[],                        \
                    char *const variables[]) {                                                     \
        if (prepare_program(path, is_searched, words)) return errno;                               \
        START(name, child, path, actions, settings, words);                                        \
    }

SPAWN(posix_spawn, false)
SPAWN(posix_spawnp, true)
