// The overlay: the program sees its own changes to files, and no real file is ever touched.
//
// `tree` begins as one link to the root. Before anything in a folder changes, the folder's link is replaced
// by a folder of links, one for each entry. Before a file changes, its link is replaced by a copy.

// Returns the real path that a place in the tree stands for, or NULL if the place is the overlay's own.
static const char *real_behind(const char *place, char *target) {
  if (read_link(place, target) || !starts_with(target, SAME_AS)) return NULL;
  return target + strlen(SAME_AS) - 1;
}

static int link_entry(const char *real_folder, const char *name, const char *copy) {
  char real[PATH_MAX], place[PATH_MAX], target[PATH_MAX];
  if (join(real, real_folder[1] ? real_folder : "", "/", name) || join(place, copy, "/", name)) return -1;
  if (read_link(real, target) && join(target, SAME_AS, real + 1, "")) return -1;
  return symlink(target, place);
}

// Replaces the link to a real folder by a folder of links. It leaves anything else alone.
static int unfold(const char *place) {
  char target[PATH_MAX], fresh[PATH_MAX];
  const char *real = real_behind(place, target);
  struct stat about;
  if (!real || stat(real, &about) || !S_ISDIR(about.st_mode)) return 0;
  if (join(fresh, folder, "/folder-XXXXXX", "") || !mkdtemp(fresh)) return -1;
  if (for_each_entry(real, link_entry, fresh)) return -1;
  chmod(fresh, (about.st_mode & 07777) | 0700);
  return unlink(place) || rename(fresh, place) ? -1 : 0;
}

static int unfold_all(const char *parent, const char *name, const char *unused) {
  char place[PATH_MAX];
  struct stat about;
  if (join(place, parent, name[0] ? "/" : "", name) || unfold(place)) return -1;
  return !lstat(place, &about) && S_ISDIR(about.st_mode) ? for_each_entry(place, unfold_all, unused) : 0;
}

static int unfold_parents(char *place) {
  for (char *end = strchr(place + strlen(tree), '/'); end; end = strchr(end + 1, '/')) {
    *end = 0;
    int result = unfold(place);
    *end = '/';
    if (result) return -1;
  }
  return 0;
}

// Replaces the link to a real file by a copy. A pipe or a device stays as it is.
static int copy_up(const char *place, int with_content) {
  char target[PATH_MAX], fresh[PATH_MAX];
  const char *real = real_behind(place, target);
  struct stat about;
  if (!real) return 0;
  if (stat(real, &about)) return unlink(place);  // else the real one would be made again
  if (!S_ISREG(about.st_mode)) return 0;
  if (join(fresh, folder, "/file", "") || copy_file(real, fresh, &about, with_content)) return -1;
  return rename(fresh, place);
}

static void to_real_if_unchanged(char *place) {
  char target[PATH_MAX];
  const char *real = real_behind(place, target);
  if (real) strcpy(place, real);
}

// Fills `place` with the path that a call must use in place of `resolved`.
static int overlay_place(const char *resolved, enum intent intent, char *place) {
  struct stat about;
  if (join(place, tree, resolved, "")) return -1;
  if (intent == LOOK || (intent == CREATE && lstat(place, &about) == 0)) {
    to_real_if_unchanged(place);
    return 0;
  }
  if (unfold_parents(place)) return -1;
  if (intent == MOVE) return unfold_all(place, "", NULL);
  if (unfold(place)) return -1;
  if (intent == WRITE || intent == REPLACE) {
    if (copy_up(place, intent == WRITE)) return -1;
    to_real_if_unchanged(place);
  }
  return 0;
}

// Whether `mkdir` makes a temporary folder as mkdtemp does. Sockets and compiled code in one must be real.
static int is_private(const char *place, mode_t mode) {
  size_t length = strlen(temporary);
  const char *path = place + strlen(tree);
  return mode == 0700 && starts_with(place, tree) && starts_with(path, temporary) &&
         strrchr(path, '/') == path + length;
}

static int make_private(const char *place) {
  char target[PATH_MAX];
  const char *real = place + strlen(tree);
  if (join(target, PRIVATE, real + 1, "") || mkdir(real, 0700)) return -1;
  return symlink(target, place);
}
