// Leads back into the mirror from the real files and folders that a run can get hold of.
//
// Each entry of UMBEL_PLACES has a letter, a real path without links, and that path's place in the
// mirror. `AppTree` in the runner's `own_copy.rs` sets the variable.

#include "preload.h"

// `env -i` and `os.environ.clear()` remove the variable.
static const char *kept;

// `tree.py` calls this too, since a worker gets the variable after its start.
EXPORT __attribute__((constructor)) void umbel_keep_places(void) {
    if (getenv(PLACES)) kept = strdup(getenv(PLACES));
}

const char *places(void) { return getenv(PLACES) ?: kept; }

static bool copy_field(const char **text, char *field) {
    size_t length = strcspn(*text, FIELD_END ENTRY_END);
    if (length >= PATH_MAX) return false;
    memcpy(field, *text, length);
    field[length] = 0;
    *text += length + ((*text)[length] != 0);
    return true;
}

// Reads the entry at `rest`, and moves on to the next one.
bool next_place(const char **rest, struct place *place) {
    if (!*rest || !**rest) return false;
    place->kind = *(*rest)++;
    return copy_field(rest, place->real) && copy_field(rest, place->mirrored);
}

// Replaces a real path with its place. `path` is in a buffer of PATH_MAX bytes.
static bool turn_into_place(char *path, enum place_kind kind) {
    struct place place;
    for (const char *rest = places(); next_place(&rest, &place);) {
        if (place.kind != kind || !is_within(path, place.real)) continue;
        const char *inside = path + strlen(place.real);
        if (strlen(place.mirrored) + strlen(inside) >= PATH_MAX) continue;
        strcpy(path, strcat(place.mirrored, inside));
        return true;
    }
    return false;
}

// Whether a path of the mirror is in the folders above the working directory, and not in the app's.
bool is_above(const char *path) {
    struct place place;
    bool found = false;
    for (const char *rest = places(); next_place(&rest, &place);) {
        if (place.kind == TREE && is_within(path, place.mirrored)) return false;
        found |= place.kind == ABOVE && is_within(path, place.mirrored);
    }
    return found;
}

// Fills a buffer of PATH_MAX bytes with where the mirror would have this open file.
static bool find_place_of(int file, char *path) {
    char link[32];
    snprintf(link, sizeof link, "/proc/self/fd/%d", file);
    if (!read_link(AT_FDCWD, link, path)) return false;
    return turn_into_place(path, TREE) || turn_into_place(path, ABOVE);
}

// `opendir` opens the real folder, since taking one over costs too much for a listing. Later calls may
// name files relative to it, so it gets a flag that means nothing for a folder.
void mark_if_borrowed(int folder, const char *path) {
    char resolved[PATH_MAX];
    int error = errno;
    if (places() && resolve_in_mirror(path, resolved)) fcntl(folder, F_SETFL, O_APPEND | O_NONBLOCK);
    errno = error;
}

bool is_marked(int folder) {
    return folder >= 0 && (fcntl(folder, F_GETFL) & (O_APPEND | O_ACCMODE)) == (O_APPEND | O_RDONLY);
}

// Fills `above` with the mirror's folder that holds this one, if this one is shared.
static bool find_parent_of_shared(int at, const char *folder, char *above) {
    struct stat facts, shared;
    struct place place;
    if (raw_stat(at, folder[0] ? folder : ".", &facts, 0)) return false;
    for (const char *rest = places(); next_place(&rest, &place);) {
        if (place.kind != SHARED_PATH || raw_stat(AT_FDCWD, place.real, &shared, 0)) continue;
        if (is_same_file(&facts, &shared)) {
            strrchr(strcpy(above, place.mirrored), '/')[1] = 0;
            return true;
        }
    }
    return false;
}

// The kernel would take `..` from a shared folder to the real parent. `buffer` has PATH_MAX bytes.
const char *reroute(int at, const char *path, char *buffer) {
    if (strlen(path) >= PATH_MAX) return path;
    const char *routed = path;
    int error = errno;
    // Each part of `buffer` ends with a slash, apart from the last.
    if (path[0] && path[0] != '/' && is_marked(at) && find_place_of(at, buffer) &&
        strlen(buffer) + 1 < PATH_MAX && !syscall(SYS_faccessat, AT_FDCWD, buffer, F_OK)) {
        routed = strcat(buffer, "/");
    } else {
        buffer[0] = 0;
    }
    for (const char *part = path; *part;) {
        size_t name = strcspn(part, "/"), length = name + strspn(part + name, "/");
        bool is_up = name == 2 && starts_with(part, "..");
        if (is_up && find_parent_of_shared(at, buffer, buffer)) {
            routed = buffer;
        } else if (strlen(buffer) + length < PATH_MAX) {
            strncat(buffer, part, length);
        } else {
            // The call must fail, and not use the path as it was given.
            routed = "";
            break;
        }
        part += length;
    }
    errno = error;
    return routed;
}

// Fills a buffer of PATH_MAX bytes, if the process works in a shared folder.
bool find_shared_working_dir(char *path) {
    return places() && syscall(SYS_getcwd, path, PATH_MAX) > 0 && turn_into_place(path, SHARED_PATH);
}

// Whether the run has removed or renamed it. The mirror does not show the state directory at all.
static bool has_gone(char *place) {
    struct stat facts;
    if (!raw_stat(AT_FDCWD, place, &facts, 0)) return false;
    char *slash = strrchr(place, '/');
    *slash = 0;
    bool has_folder = !raw_stat(AT_FDCWD, place, &facts, 0);
    *slash = '/';
    return has_folder;
}

#define REAL_FILE "umbel: refusing to change %s through a descriptor, which has your real file open\n"

// A file that was opened for reading is the real one. Before a call changes it, this puts the mirror's
// copy behind the descriptor.
int take_over_descriptor(int file) {
    char path[PATH_MAX];
    struct stat real, own;
    int error = errno, flags = fcntl(file, F_GETFL);
    bool is_mirrored = flags >= 0 && (flags & O_ACCMODE) == O_RDONLY && find_place_of(file, path) &&
                       !syscall(SYS_fstat, file, &real) && real.st_nlink;
    if (is_mirrored && has_gone(path)) return refuse(REAL_FILE, strrchr(path, '/') + 1);
    is_mirrored = is_mirrored && !raw_stat(AT_FDCWD, path, &own, 0);
    if (is_mirrored && prepare(AT_FDCWD, path, HOLD, true) < 0) return -1;
    if (is_mirrored && !raw_stat(AT_FDCWD, path, &own, 0) && !is_same_file(&real, &own)) {
        int copy = raw_open(AT_FDCWD, path, flags & ~O_NOFOLLOW, 0);
        if (copy < 0) return -1;
        lseek(copy, lseek(file, 0, SEEK_CUR), SEEK_SET);
        int result = dup3(copy, file, fcntl(file, F_GETFD) & FD_CLOEXEC ? O_CLOEXEC : 0);
        syscall(SYS_close, copy);
        if (result < 0) return -1;
    }
    errno = error;
    return 0;
}

// Comes before a change through a link, which may be one of `/proc/PID/fd`. `target` is what the link
// leads to, before and after. For a file in memory, this makes no call to the kernel.
int prepare_reopening(const char *link, char *target) {
    char place[PATH_MAX];
    const char *number = starts_with(link, "/proc/") ? strstr(link, "/fd/") : NULL;
    if (!number) return 0;
    strcpy(place, target);
    if (!turn_into_place(place, TREE) && !turn_into_place(place, ABOVE)) return 0;
    // The link's mode shows how the file was opened.
    struct stat facts;
    if (raw_stat(AT_FDCWD, link, &facts, AT_SYMLINK_NOFOLLOW) || (facts.st_mode & S_IWUSR)) return 0;
    char own[PATH_MAX];
    if (read_link(AT_FDCWD, "/proc/self", own) && is_within(link + strlen("/proc/"), own)) {
        return take_over_descriptor(atoi(number + strlen("/fd/"))) || !read_link(AT_FDCWD, link, target);
    }
    bool is_mirrored = has_gone(place) || !raw_stat(AT_FDCWD, place, &facts, 0);
    return is_mirrored ? refuse(REAL_FILE, target) : 0;
}
