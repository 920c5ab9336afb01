// Draws a frame with its annotations. Points are fractions of the frame.

export const clipAt = (clips, frame) => clips.find((clip) => clip.start <= frame && frame <= clip.end);
const isKnown = (points) => points && points.flat().every((value) => value !== null);

export function paint(canvas, { picture, masks, episode, clicks, frame, colours, tracePoints, showsOverlays }) {
  const pen = canvas.getContext("2d");
  const { width, height } = canvas;
  const at = ([x, y]) => [x * width, y * height];
  const unit = window.devicePixelRatio;
  pen.drawImage(picture, 0, 0, width, height);
  if (!showsOverlays) return;
  if (masks) pen.drawImage(masks, 0, 0, width, height);

  function stroke(colour, outline, dashes = []) {
    pen.beginPath();
    outline();
    Object.assign(pen, { strokeStyle: `rgb(${colour})`, lineWidth: 2 * unit });
    pen.setLineDash(dashes.map((length) => length * unit));
    pen.stroke();
  }
  function box(field, corners, dashes) {
    if (!isKnown(corners)) return;
    const [[left, top], [right, bottom]] = corners.map(at);
    stroke(colours[field], () => pen.rect(left, top, right - left, bottom - top), dashes);
  }
  const ring = (colour, point, radius) => stroke(colour, () => pen.arc(...at(point), radius * unit, 0, 2 * Math.PI));

  const contact = episode.contacts.find((one) => one.start <= frame && frame <= one.frame);
  box("placement", clipAt(episode.clips, frame)?.placement, [6, 4]);
  box("affordance_box", contact?.box, [6, 4]);
  box("object_box", episode.object_box[frame]);
  box("gripper_box", episode.gripper_box[frame]);
  contact?.points?.forEach((point) => ring(colours.contact_points, point, 3));
  const trace = episode.path.slice(frame, frame + tracePoints);
  if (isKnown(trace)) stroke(colours.trace, () => trace.forEach((point) => pen.lineTo(...at(point))));
  if (isKnown(trace[0])) ring(colours.trace, trace[0], 3);
  for (const click of clicks.filter((one) => one.frame === frame)) {
    const field = !click.inside ? "contact_points" : click.object ? "object_box" : "gripper_box";
    ring(colours[field], [click.x, click.y], 6);
  }
}
