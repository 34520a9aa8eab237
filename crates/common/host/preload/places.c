// Leads back into the mirror from the real files and folders that a run can get hold of.
//
// Each entry of UMBEL_PLACES has a letter, a real path without links, and that path's place in the
// mirror. `AppTree` in the runner's `own_copy.rs` sets the variable.

#include "preload.h"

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
    for (const char *rest = getenv(PLACES); next_place(&rest, &place);) {
        if (place.kind != kind || !starts_with(path, place.real)) continue;
        const char *inside = path + strlen(place.real);
        if ((*inside && *inside != '/') || strlen(place.mirrored) + strlen(inside) >= PATH_MAX) continue;
        strcpy(path, strcat(place.mirrored, inside));
        return true;
    }
    return false;
}

// Fills `above` with the mirror's folder that holds this one, if this one is shared.
static bool find_parent_of_shared(int at, const char *folder, char *above) {
    struct stat facts, shared;
    struct place place;
    if (raw_stat(at, folder[0] ? folder : ".", &facts, 0)) return false;
    for (const char *rest = getenv(PLACES); next_place(&rest, &place);) {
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
    buffer[0] = 0;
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
    return getenv(PLACES) && syscall(SYS_getcwd, path, PATH_MAX) > 0 && turn_into_place(path, SHARED_PATH);
}

// A file that was opened for reading is the real one. Before a call changes its mode, owner or times,
// this puts the mirror's copy behind the descriptor.
int take_over_descriptor(int file) {
    char link[32], path[PATH_MAX];
    struct stat real, own;
    int error = errno, flags = fcntl(file, F_GETFL);
    snprintf(link, sizeof link, "/proc/self/fd/%d", file);
    bool is_mirrored = flags >= 0 && (flags & O_ACCMODE) == O_RDONLY && read_link(AT_FDCWD, link, path) &&
                       (turn_into_place(path, TREE) || turn_into_place(path, ABOVE)) &&
                       !raw_stat(AT_FDCWD, path, &own, 0);
    if (is_mirrored && prepare(AT_FDCWD, path, HOLD, true) < 0) return -1;
    if (is_mirrored && !raw_stat(AT_FDCWD, path, &own, 0) && !syscall(SYS_fstat, file, &real) &&
        !is_same_file(&real, &own)) {
        int copy = raw_open(AT_FDCWD, path, flags, 0);
        if (copy < 0) return -1;
        lseek(copy, lseek(file, 0, SEEK_CUR), SEEK_SET);
        int result = dup3(copy, file, fcntl(file, F_GETFD) & FD_CLOEXEC ? O_CLOEXEC : 0);
        syscall(SYS_close, copy);
        if (result < 0) return -1;
    }
    errno = error;
    return 0;
}
