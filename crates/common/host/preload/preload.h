// The library that every app's process preloads. `src/preload.rs` says what it is for.
//
// Its functions run inside calls that may come from a signal handler or follow a `vfork`. So they
// allocate nothing, and reach the kernel through `syscall`, which also keeps them from calling
// their own replacements.

#define _GNU_SOURCE
// With these, the C library's headers would rename or define the functions that are replaced.
#undef _FILE_OFFSET_BITS
#undef _FORTIFY_SOURCE

#include <alloca.h>
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define EXPORT __attribute__((visibility("default")))

// The C library's function of this name.
#define NEXT(name)                                                                                 \
    ({                                                                                             \
        static void *found;                                                                        \
        if (!found) found = dlsym(RTLD_NEXT, #name);                                               \
        (__typeof__(&name))found;                                                                  \
    })

// Programs that were built before glibc 2.33 call the functions with an `x`. The headers of those
// releases define the others inline, so all get their names from the assembler.
#define REPLACE(name, parameters, result)                                                          \
    EXPORT int replaced_##name parameters __asm__(#name);                                          \
    int replaced_##name parameters { return result; }

// A link whose target starts like this is borrowed. `BORROWED` in `src/preload.rs` is the same.
#define BORROWED "/.//."
// The same for a link to a path that all runs share, through which a write reaches the real file.
#define SHARED "/././."
// The start of the name of a copy that is not whole yet. `DRAFT` in `src/preload.rs` is the same.
#define DRAFT ".umbel-draft-"

// These part the entries of a variable, and an entry's fields.
#define ENTRY_END "\x1e"
#define FIELD_END "\x1f"
#define PLACES "UMBEL_PLACES"

enum place_kind {
    SHARED_PATH = 's',
    // A mirrored folder.
    TREE = 't',
    // The app's mirrored folder, for a run that may also work in the real one.
    CODE = 'c',
    // The highest mirrored folder above the working directory.
    ABOVE = 'a',
};
// The letter of an entry for a folder whose entries are lent late. Such an entry is never the first.
#define CROWDED "l"

struct place {
    enum place_kind kind;
    char real[PATH_MAX], mirrored[PATH_MAX];
};

// What a call does with the last part of its path.
enum use {
    // Resolves the path, and changes nothing.
    LOOK,
    // The same, but as the app is to see it, with shared paths in the mirror.
    SHOW,
    // Only passes through the folders on the way.
    PASS,
    // Makes a new entry, and fails if there is one.
    CREATE,
    // Removes or replaces the entry.
    REMOVE,
    // Gives the entry another name.
    MOVE,
    // Writes to the file, and keeps its content.
    WRITE,
    // Writes only to the file's end.
    APPEND,
    // Has just made the entry, under a name that was not known before.
    MADE,
    // Empties the file.
    OVERWRITE,
    // Changes the mode, owner or times, or takes the folder as the base of later calls.
    HOLD,
};

// The real folder as a borrowed link has it, and the open folder that gets its entries.
struct lending {
    const char *real;
    int draft;
};

// borrowed.c
int lend(int real, const char *name, void *lending);
bool is_borrowed(int folder, const char *path);
bool is_disguised(int folder, const char *path);
int take_over(const char *path, enum use use);
int take_over_tree(char *path);
int each_entry(int folder, int (*visit)(int, const char *, void *), void *context);
int copy_content(int from, int to);

// crowded.c
bool has_crowded_folder(void);
int lend_late(char *path, bool with_neighbours);
void lend_on_way(int at, const char *path);
int lend_all_in(int at, const char *folder);

// denials.c
void note_denial(int at, const char *path, enum use use);

// paths.c
bool find_start(int folder, const char *path, char *resolved);
bool resolve(int folder, const char *path, char *resolved);
int prepare(int folder, const char *path, enum use use, bool follows);
void prepare_renaming(int from_at, const char *from, int to_at, const char *to);
bool resolve_in_mirror(const char *path, char *resolved);

// places.c
const char *places(void);
bool next_place(const char **rest, struct place *place);
const char *reroute(int at, const char *path, char *buffer);
bool find_shared_working_dir(char *path);
bool is_above(const char *path);
void mark_if_borrowed(int folder, const char *path);
bool is_marked(int folder);
int take_over_descriptor(int file);
int prepare_reopening(const char *link, char *target);

// reads.c
void note_read(int at, const char *given, const char *path, bool is_read);

// writes.c
enum use use_of(int flags);

// undo.c
bool is_watched_link(const char *path);
bool keep_earlier(const char *path, enum use use, bool is_behind_link);
void keep_renamed(char *from, char *to, bool is_behind_link);

// unwatched.c
int prepare_program(const char *name, bool is_searched, const char *folder, char *const *words,
                    char *const *variables);

// looks.c
void keep_identity(const struct stat *real, const struct stat *own);

static inline int raw_stat(int folder, const char *path, void *facts, int flags) {
    return syscall(SYS_newfstatat, folder, path, facts, flags);
}

static inline int raw_open(int folder, const char *path, int flags, mode_t mode) {
    return syscall(SYS_openat, folder, path, flags | O_CLOEXEC, mode);
}

// Reads a link's target into a buffer of PATH_MAX bytes.
static inline bool read_link(int folder, const char *path, char *target) {
    long length = syscall(SYS_readlinkat, folder, path, target, PATH_MAX - 1);
    if (length >= 0) target[length] = 0;
    return length >= 0;
}

static inline bool starts_with(const char *text, const char *start) {
    return strncmp(text, start, strlen(start)) == 0;
}

static inline bool is_within(const char *path, const char *folder) {
    return starts_with(path, folder) && (!path[strlen(folder)] || path[strlen(folder)] == '/');
}

// Says why a call fails, since the app may not. The text has one `%s`.
static inline int refuse(const char *text, const char *name) {
    char line[1024], start[200] = {0};
    snprintf(line, sizeof line, text, strncpy(start, name, sizeof start - 1));
    syscall(SYS_write, STDERR_FILENO, line, strlen(line));
    errno = EPERM;
    return -1;
}

static inline bool is_same_file(const struct stat *one, const struct stat *other) {
    return one->st_dev == other->st_dev && one->st_ino == other->st_ino;
}

// The headers promise that paths are not null, and the compiler would drop a plain check.
static inline bool is_null(const void *volatile pointer) { return !pointer; }

// Such a path leaves a borrowed folder for the real parent, unless the folder is taken over first.
static inline bool goes_up(const char *path) { return !is_null(path) && strstr(path, "/.."); }

static inline bool may_leave_mirror(int at, const char *path) {
    return !is_null(path) && (strstr(path, "..") || (path[0] != '/' && is_marked(at)));
}

// Every replacement begins with this. The new path lasts until the function returns.
#define REROUTE(at, path)                                                                          \
    (path = may_leave_mirror(at, path) ? reroute(at, path, alloca(PATH_MAX)) : path,               \
     lend_on_way(at, path))
