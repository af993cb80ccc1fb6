// The playground's image, which may be picked, pasted or dropped. It is too large for the tab's storage.

// The chosen file's name, and a promise of its data: URL.
let picture = null;

function dataUrlOf(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new PageError("The image's file can't be read. Choose it again.", "image"));
    reader.readAsDataURL(file);
  });
}

// The page sends any file, since only the server knows which types it reads.
async function showImage() {
  const [file] = $("image").files;
  const chosen = (picture = file ? { name: file.name, url: dataUrlOf(file) } : null);
  $("picture").hidden = !file;
  $("preview").alt = file?.name ?? "";
  $("preview").removeAttribute("src");
  const url = await chosen?.url.catch(() => null);
  if (url && picture === chosen) $("preview").src = url;
}

function setImage(file) {
  const files = new DataTransfer();
  if (file) files.items.add(file);
  $("image").files = files.files;
  $("image").dispatchEvent(new Event("input", { bubbles: true }));
}

$("image").addEventListener("input", showImage);
$("remove").addEventListener("click", () => {
  setImage(null);
  $("image").focus();
});
document.addEventListener("paste", (event) => {
  // A word processor copies a picture of its text too, and a text box should get the text.
  const { files, types } = event.clipboardData;
  if (!files.length || (types.includes("text/plain") && event.target.matches("textarea, input.wide"))) return;
  event.preventDefault();
  setImage(files[0]);
});
document.addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
document.addEventListener("drop", (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  setImage(event.dataTransfer.files[0]);
});
