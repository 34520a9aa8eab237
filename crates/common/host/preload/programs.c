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

static const char *preloaded(char *const *variables) {
    for (size_t at = count(variables); at--;) {
        if (starts_with(variables[at], KEY)) return variables[at] + strlen(KEY);
    }
    return "";
}

static char *const *with_library(char *const *variables, char **copy, char *setting) {
    const char *others = preloaded(variables);
    // The process that holds the library may have ended.
    if (strstr(others, own_path) || syscall(SYS_faccessat, AT_FDCWD, own_path, R_OK)) {
        return variables;
    }
    size_t kept = 0;
    for (size_t at = 0, all = count(variables); at < all; at++) {
        if (!starts_with(variables[at], KEY)) copy[kept++] = variables[at];
    }
    strcat(strcat(strcat(strcpy(setting, KEY), others), others[0] ? ":" : ""), own_path);
    copy[kept] = setting;
    copy[kept + 1] = NULL;
    return copy;
}

#define START(name, ...)                                                                           \
    char *copy[count(variables) + 2];                                                              \
    char setting[sizeof KEY + strlen(preloaded(variables)) + 1 + strlen(own_path)];                \
    return NEXT(name)(__VA_ARGS__, with_library(variables, copy, setting))

EXPORT int execve(const char *path, char *const words[], char *const variables[]) {
    START(execve, path, words);
}

EXPORT int execvpe(const char *name, char *const words[], char *const variables[]) {
    START(execvpe, name, words);
}

EXPORT int execv(const char *path, char *const words[]) { return execve(path, words, environ); }

EXPORT int execvp(const char *name, char *const words[]) { return execvpe(name, words, environ); }

#define SPAWN(name)                                                                                \
    EXPORT int name(pid_t *child, const char *path, const posix_spawn_file_actions_t *actions,     \
                    const posix_spawnattr_t *settings, char *const words[],                        \
                    char *const variables[]) {                                                     \
        START(name, child, path, actions, settings, words);                                        \
    }

SPAWN(posix_spawn)
SPAWN(posix_spawnp)
