// Editing users and their permissions.

const RIGHTS = ["configure", "write", "read"];

async function editUser(name) {
  const old = name && await api("GET", `users/${escaped(name)}`);
  return ask({
    title: old ? `User ${quoted(name)}` : "Add a user",
    content: [
      !old && field("Name", "user", { required: true }),
      field("Password", "password", {
        type: "password", autocomplete: "new-password", required: !old, hint: old && "Leave it empty to keep it.",
      }),
      field("Tags", "tags", {
        value: old ? old.tags.join(", ") : "",
        hint: "management, policymaker, monitoring or administrator. An application needs none.",
      }),
    ],
    verb: "Save",
    async act({ user = name, password, tags }) {
      if (!old && figures.users.some((each) => each.name === user)) {
        throw new Error("A user has that name. Edit it, or choose another.");
      }
      // The API clears a password that is left out.
      const secret = password ? { password } : { password_hash: old.password_hash, hashing_algorithm: old.hashing_algorithm };
      await api("PUT", `users/${escaped(user)}`, { body: { ...secret, tags: tags.split(/[\s,]+/).filter(Boolean) } });
      if (password && user === figures.user.name) login.remember(user, password);
      return `Saved the user ${quoted(user)}.${old ? "" : " Now give it permissions."}`;
    },
  });
}

async function editPermissions(user) {
  const granted = await api("GET", `users/${escaped(user)}/permissions`);
  const grantIn = (vhost) => granted.find((each) => each.vhost === vhost);
  const vhost = field("Vhost", "vhost", { choices: figures.vhosts });
  const entry = field("May enter", "entry", { choices: ["yes", "no"] });
  const patterns = RIGHTS.map((right) => field(`May ${right} names that match`, right));
  vhost.onchange = () => RIGHTS.forEach((right, at) => {
    patterns[at].control.value = grantIn(vhost.control.value)?.[right] ?? ".*";
  });
  vhost.onchange();
  return ask({
    title: `Permissions of ${quoted(user)}`,
    content: [vhost, entry, ...patterns],
    verb: "Save",
    async act({ vhost, entry, ...body }) {
      const path = `permissions/${pathOf(vhost, user)}`;
      if (entry === "yes") await api("PUT", path, { body });
      else if (grantIn(vhost)) await api("DELETE", path);
      return `Saved the permissions of ${quoted(user)}.`;
    },
  });
}

function deleteUser(name) {
  const open = figures.connections.filter((connection) => connection.user === name);
  return ask({
    title: `Delete the user ${quoted(name)}?`,
    content: [
      `This removes its permissions, and closes ${counted(open.length, "connection")}.`,
      name === figures.user.name && "You are logged in as this user.",
    ],
    verb: "Delete",
    destroys: true,
    async act() {
      await api("DELETE", `users/${escaped(name)}`);
      return `Deleted the user ${quoted(name)}.`;
    },
  });
}
