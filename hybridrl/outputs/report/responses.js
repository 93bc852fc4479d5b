// One logged group: its prompt, its responses, and why each got its reward.

/** Text, with its images in their places and the words that are searched for marked. */
function withImages(text, images = {}) {
  const shown = (part) => set(el("img"), { src: images[part], alt: part, title: part });
  return text.split(/(<image \d+x\d+ [0-9a-f]{24}>)/).map((part, i) => (i % 2 && images[part] ? shown(part) : withMarks(part)));
}

const searched = () => (view.prompts.search ?? "").trim().toLowerCase();

function withMarks(text) {
  const pattern = searched().replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
  return pattern ? text.split(new RegExp(`(${pattern})`, "i")).map((part, i) => (i % 2 ? el("mark", part) : part)) : text;
}

/** A row's own verifier takes the weight of `auto`. */
function weightOf(run, part, each) {
  const parts = [run.recipe.reward ?? []].flat(), named = (name) => parts.find((x) => String(x.name).split(":").at(-1) === name);
  return (named(part) ?? (part === each.main_part ? named("auto") : null))?.weight ?? 1;
}

/** What the algorithm takes from a logged reward before it computes the advantage. */
function penaltiesOf(run, each) {
  const { truncated_penalty, truncated_reward, overlong_share, mask_truncated } = run.penalties;
  const isCut = each.finish_reason === "length", limit = each.limit ?? run.recipe.rollout?.max_new_tokens;
  if (each.reward == null) return [];
  const masked = isCut && mask_truncated && ["cut off", "left out of the loss"];
  if (isCut && truncated_reward != null) return [["cut off", `trained with a reward of ${number(truncated_reward)}`], masked];
  const overlong = overlong_share ? Math.min(1, (each.length - limit) / (overlong_share * limit) + 1) : 0;
  return [
    isCut && truncated_penalty > 0 && ["penalty, cut off", `${signed(number)(-truncated_penalty)} before the advantage`],
    overlong > 0 && ["penalty, overlong", `${signed(number)(-overlong)} before the advantage`],
    masked,
  ];
}

function reasons(run, each, { evaluation }) {
  const parts = Object.entries(each.reward_parts ?? {}).map(([name, value]) => {
    const weight = weightOf(run, name, each);
    return [name, name.includes("/") || weight === 1 ? number(value) : `${number(value)} × ${number(weight)}`];
  });
  const verdict = each.correct === 1 ? el("b.up", " right") : each.correct === 0 && el("b.down", " wrong");
  const hasFailed = ![undefined, "ok", "unscored"].includes(each.status);
  const rows = [
    each.answered === false ? ["answer", "none could be read"] : each.extracted != null && ["answer", [withMarks(each.extracted), verdict]],
    ...parts,
    ...Object.entries(each.notes ?? {}).map(([name, text]) => [name, withMarks(text)]),
    ...(each.failed_parts ?? []).map((name) => [name, "failed"]),
    Boolean(each.extra_reward) && ["other roles", signed(number)(each.extra_reward)],
    hasFailed && [`status ${each.status}`, `ranked last in its group${each.penalty ? `, with at most ${number(each.penalty)}` : ""}`],
    each.status === "unscored" && ["status unscored", "left out"],
    each.error && ["error", withMarks(each.error)],
    ...(evaluation ? [] : penaltiesOf(run, each)),
  ].filter(Boolean);
  return rows.length > 0 && el("dl.why", rows.map(([name, value]) => [el("dt", name), el("dd", value)]));
}

/** In the log of a supervised run, a chosen reply has reward 1, a rejected one 0, and any other none. */
function response(run, each, group) {
  const side = run.supervised && !group.evaluation && each.reward != null && (each.reward ? "chosen" : "rejected");
  const lean = side ? each.reward - 0.5 : group.evaluation ? { 0: -1, 1: 1 }[each.correct] : each.advantage;
  const tone = lean > 0 ? "up" : lean < 0 ? "down" : "flat";
  const flags = [each.finish_reason === "length" ? "cut off" : each.finish_reason, each.status];
  const isScored = Boolean(group.evaluation) || isRewarded(run);
  const head = el(
    "div.scores",
    side && el(`b.${tone}`, side),
    isScored && el("span", "reward ", el("b", number(each.reward))),
    !run.supervised && !group.evaluation && el("span", "advantage ", el(`b.${tone}`, signed(number)(each.advantage))),
    el("span.note", counted(each.tokens, "token")),
    flags.filter((flag) => flag && flag !== "stop" && flag !== "ok").map((flag) => el("span.flag", flag)),
  );
  const turn = ({ role, text, name, error, reward }) => {
    const label = [role, name, error && "failed", reward != null && `reward ${number(reward)}`].filter(Boolean).join(" · ");
    return el(role === "assistant" ? "div.turn" : "div.turn.observed", (each.calls || each.turns.length > 1) && el("small", label), withImages(text, group.images));
  };
  const text = set(el("div.text", each.calls ? tree(each, turn) : each.turns.map(turn)), { tabIndex: 0 });
  return el(`article.${tone}`, head, isScored && reasons(run, each, group), text);
}

// A call that goes on from another stands below it. One that forks is set in, before that.
function tree({ calls, count }, turn) {
  const children = (parent) => calls.flatMap((call, i) => (call.after === parent ? [i] : []));
  const branch = (i) => {
    const { after, reused, continues, turns } = calls[i];
    const from = after == null ? "" : continues ? `, after call ${after + 1}` : `, forks from call ${after + 1} at token ${number(reused)}`;
    const next = children(i).findLast((child) => calls[child].continues);
    const forks = children(i).filter((child) => child !== next);
    return [
      el("div.call", el("b", `call ${i + 1}${from}`), turns.map(turn)),
      ...forks.map((child) => el("div.fork", branch(child))),
      ...(next === undefined ? [] : branch(next)),
    ];
  };
  const more = count > calls.length && el("small", `${count - calls.length} more calls are in rollouts/.`);
  return [...children(null).map((root) => el("div.root", branch(root))), more];
}

/** The last message is the question. Long ones before it are folded, so that it is in sight. */
function promptOf(group) {
  const message = ({ role, text }, i) => {
    const body = withImages(text, group.images), isFound = searched() && text.toLowerCase().includes(searched());
    const isFolded = i < group.prompt.length - 1 && text.length > 200;
    return isFolded ? set(el("details.turn", el("summary", `${role}: ${text.slice(0, 40)}…`), body), { open: isFound }) : el("div.turn", el("small", role), body);
  };
  const answer = group.answer != null && el("div.turn.answer", el("small", "reference answer"), withMarks(group.answer));
  return el("div.prompt", group.prompt.map(message), answer);
}

function responsesOf(run, group) {
  const best = [...group.responses].sort((a, b) => (b.reward ?? -1e300) - (a.reward ?? -1e300));
  const [up, down] = group.evaluation ? ["right", "wrong"] : run.supervised ? ["chosen", "rejected"] : ["made likelier", "made less likely"];
  const key = el("p.note.tones", el("span.up", up), el("span.down", down), el("span", "neither"));
  return [key, el("div.responses", best.map((each) => response(run, each, group)))];
}
