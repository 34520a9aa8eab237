// Replaces the functions that start programs, and hands this library on to each program.

#include "preload.h"

#include <spawn.h>
#include <stdarg.h>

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

// `server/stock.py` gives Ray's actors a copy under this name.
#define COPY "/umbel-preload.so"

static bool lacks_library(char *const *variables) {
    if (strstr(preloaded(variables), own_path) || strstr(preloaded(variables), COPY)) return false;
    // The process that holds the library may have ended.
    return !syscall(SYS_faccessat, AT_FDCWD, own_path, R_OK);
}

#define LIST_BYTES(variables) (sizeof KEY + strlen(preloaded(variables)) + 1 + strlen(own_path))

static char *list_with_library(char *const *variables, char *setting) {
    const char *others = preloaded(variables);
    return strcat(strcat(strcat(strcpy(setting, KEY), others), others[0] ? ":" : ""), own_path);
}

static char *const *with_library(char *const *variables, char **copy, char *list, char *known) {
    bool is_added = lacks_library(variables);
    size_t kept = 0;
    for (size_t at = 0, all = count(variables); at < all; at++) {
        if (!is_added || !starts_with(variables[at], KEY)) copy[kept++] = variables[at];
    }
    if (is_added) copy[kept++] = list_with_library(variables, list);
    if (places() && !find(variables, PLACES "=")) {
        copy[kept++] = strcat(strcpy(known, PLACES "="), places());
    }
    copy[kept] = NULL;
    return copy;
}

// The result lasts until the function returns.
#define WITH_LIBRARY(variables)                                                                    \
    with_library(variables, alloca((count(variables) + 3) * sizeof(char *)),                       \
                 alloca(LIST_BYTES(variables)), alloca(sizeof PLACES + 1 + strlen(places() ?: "")))
#define START(name, ...) return NEXT(name)(__VA_ARGS__, WITH_LIBRARY(variables))

EXPORT int execve(const char *path, char *const words[], char *const variables[]) {
    REROUTE(AT_FDCWD, path);
    if (prepare_program(path, false, ".", words, variables)) return -1;
    START(execve, path, words);
}

EXPORT int execvpe(const char *name, char *const words[], char *const variables[]) {
    REROUTE(AT_FDCWD, name);
    if (prepare_program(name, true, ".", words, variables)) return -1;
    START(execvpe, name, words);
}

EXPORT int execv(const char *path, char *const words[]) { return execve(path, words, environ); }

EXPORT int execvp(const char *name, char *const words[]) { return execvpe(name, words, environ); }

// The C library's own versions of these do not call the replacements above.
#define LISTED(name, start, has_variables)                                                         \
    EXPORT int name(const char *path, const char *first, ...) {                                    \
        va_list rest;                                                                              \
        size_t all = 1;                                                                            \
        va_start(rest, first);                                                                     \
        for (const char *word = first; !is_null(word); word = va_arg(rest, char *)) all++;         \
        char *const *variables = has_variables ? va_arg(rest, char *const *) : environ;            \
        va_end(rest);                                                                              \
        char *words[all];                                                                          \
        va_start(rest, first);                                                                     \
        for (size_t at = 0; at < all; at++) words[at] = at ? va_arg(rest, char *) : (char *)first; \
        va_end(rest);                                                                              \
        return start(path, words, variables);                                                      \
    }

LISTED(execl, execve, false)
LISTED(execle, execve, true)
LISTED(execlp, execvpe, false)

// Older C libraries do not have this function.
EXPORT int execveat(int at, const char *path, char *const words[], char *const variables[], int flags) {
    REROUTE(at, path);
    char whole[32 + strlen(path)];
    snprintf(whole, sizeof whole, "/proc/self/fd/%d%s%s", at, path[0] ? "/" : "", path);
    const char *program = at == AT_FDCWD || path[0] == '/' ? path : whole;
    if (prepare_program(program, false, ".", words, variables)) return -1;
    return syscall(SYS_execveat, at, path, words, WITH_LIBRARY(variables), flags);
}

EXPORT int fexecve(int file, char *const words[], char *const variables[]) {
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", file);
    if (prepare_program(path, false, ".", words, variables)) return -1;
    START(fexecve, file, words);
}

// The C library gives the shell this process's variables, so those that were removed must come back.
static int prepare_shell(const char *command) {
    char list[LIST_BYTES(environ)];
    const char *whole = list_with_library(environ, list) + strlen(KEY);
    if (lacks_library(environ) && setenv("LD_PRELOAD", whole, true)) return -1;
    if (places() && setenv(PLACES, places(), false)) return -1;
    return prepare_program("/bin/sh", false, ".", (char *[]){"sh", (char *)command, NULL}, environ);
}

EXPORT int system(const char *command) { return prepare_shell(command) ? -1 : NEXT(system)(command); }

EXPORT FILE *popen(const char *command, const char *mode) {
    return prepare_shell(command) ? NULL : NEXT(popen)(command, mode);
}

typedef posix_spawn_file_actions_t actions_t;

// Where the child of `posix_spawn` is to work, by the actions that this thread has listed last.
static __thread struct {
    const actions_t *actions;
    char folder[PATH_MAX];
} move;

static const char *folder_of(const actions_t *actions) {
    return actions && actions == move.actions ? move.folder : ".";
}

// Fills a buffer of PATH_MAX bytes with the path as this process must give it.
static const char *seen_from(const char *folder, const char *path, char *whole) {
    if (path[0] == '/' || strcmp(folder, ".") == 0) return path;
    return snprintf(whole, PATH_MAX, "%s/%s", folder, path) < PATH_MAX ? whole : "";
}

EXPORT int posix_spawn_file_actions_init(actions_t *actions) {
    if (actions == move.actions) move.actions = NULL;
    return NEXT(posix_spawn_file_actions_init)(actions);
}

// Older C libraries do not have this function.
EXPORT int posix_spawn_file_actions_addchdir_np(actions_t *actions, const char *path) {
    if (!NEXT(posix_spawn_file_actions_addchdir_np)) return ENOSYS;
    char whole[PATH_MAX];
    const char *folder = seen_from(folder_of(actions), path, whole), *given = folder;
    REROUTE(AT_FDCWD, folder);
    if (prepare(AT_FDCWD, folder, HOLD, true) < 0) return errno;
    snprintf(move.folder, PATH_MAX, "%s", folder);
    move.actions = actions;
    return NEXT(posix_spawn_file_actions_addchdir_np)(actions, folder == given ? path : folder);
}

EXPORT int posix_spawn_file_actions_addopen(actions_t *actions, int file, const char *path, int flags,
                                            mode_t mode) {
    char whole[PATH_MAX];
    const char *seen = seen_from(folder_of(actions), path, whole), *given = seen;
    REROUTE(AT_FDCWD, seen);
    if (prepare(AT_FDCWD, seen, use_of(flags), true) < 0) return errno;
    if (seen != given) path = seen;
    return NEXT(posix_spawn_file_actions_addopen)(actions, file, path, flags, mode);
}

#define SPAWN(name, is_searched)                                                                   \
    EXPORT int name(pid_t *child, const char *path, const actions_t *actions,                      \
                    const posix_spawnattr_t *settings, char *const words[],                        \
                    char *const variables[]) {                                                     \
        char whole[PATH_MAX];                                                                      \
        const char *folder = folder_of(actions);                                                   \
        const char *seen = is_searched && !strchr(path, '/') ? path : seen_from(folder, path, whole); \
        const char *given = seen;                                                                  \
        REROUTE(AT_FDCWD, seen);                                                                   \
        if (prepare_program(seen, is_searched, folder, words, variables)) return errno;            \
        START(name, child, seen == given ? path : seen, actions, settings, words);                 \
    }

SPAWN(posix_spawn, false)
SPAWN(posix_spawnp, true)
